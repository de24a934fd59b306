/* What a stock TVM kernel expects of TVM's runtime, so that it runs without it, on OpenMP. */
#include <omp.h>
#include <stdint.h>
#include <stdlib.h>

typedef struct {
  void *barrier;
  int32_t tasks;
} Team;

static int launch(int (*task)(int, Team *, void *), void *data, int wanted) {
  int status = 0;
#pragma omp parallel reduction(| : status)
  status |= task(omp_get_thread_num(), &(Team){NULL, omp_get_num_threads()}, data);
  return status;
}

static void *reserve(int device_type, int device, uint64_t bytes, int code, int bits) {
  return aligned_alloc(64, (bytes + 63) & -64);
}

static int release(int device_type, int device, void *block) {
  free(block);
  return 0;
}

void *__TVMBackendParallelLaunch = launch;
void *__TVMBackendAllocWorkspace = reserve, *__TVMBackendFreeWorkspace = release;
