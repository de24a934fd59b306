/* One Qwen3.5 decode step in float16, from plain C. docs/artifacts.md has the commands. */
#include <stdio.h>

#include "convsmith.h"

enum { CHANNELS = 6144, WIDTH = 4 };

static _Float16 x[CHANNELS], weight[CHANNELS * WIDTH], state[CHANNELS * WIDTH], out[CHANNELS];

static void fill(_Float16 *values, int count, int period, float scale) {
  for (int i = 0; i < count; i++) values[i] = (i % period - period / 2) / scale;
}

static DLTensor describe(_Float16 *values, int rank, int64_t *shape) {
  return (DLTensor){
      .data = values, .device = {kDLCPU, 0}, .ndim = rank, .dtype = {kDLFloat, 16, 1}, .shape = shape};
}

int main(void) {
  fill(x, CHANNELS, 17, 32);
  fill(weight, CHANNELS * WIDTH, 13, 64);
  fill(state, CHANNELS * WIDTH, 11, 32);
  int64_t shape[] = {1, CHANNELS, WIDTH};
  DLTensor token = describe(x, 2, shape), result = describe(out, 2, shape);
  DLTensor taps = describe(weight, 2, shape + 1), history = describe(state, 3, shape);

  convsmith_cpu_update_float16_w4_args arguments = {
      .x = &token, .conv_state = &history, .weight = &taps, .out = &result, .silu = 1};
  ConvsmithContext context = {0};
  if (convsmith_cpu_update_float16_w4(&arguments, &context) != CONVSMITH_OK) {
    fprintf(stderr, "%s\n", context.error);
    return 1;
  }
  for (int i = 0; i < CHANNELS; i++) printf("%.9g\n", (double)out[i]);
  for (int i = 0; i < CHANNELS * WIDTH; i++) printf("%.9g\n", (double)state[i]);
  return 0;
}
