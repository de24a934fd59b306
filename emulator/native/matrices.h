// Tensor-core instructions, on float16 or bfloat16 with float32 sums.
#pragma once
#include "floats.h"
#include "memory.h"

// The manual leaves the rounding open. Tensor cores truncate, which is the worse choice.
inline u64 truncated(const Instruction &i, double sum) {
  float nearest = sum;
  return single_result(i, std::fabs(nearest) > std::fabs(sum) && std::isfinite(nearest)
                              ? single(std::bit_cast<u32>(nearest) - 1)
                              : nearest);
}

inline void unpack_pair(Kind kind, u64 pair, float *to) {
  to[0] = from_half(kind, pair), to[1] = from_half(kind, pair >> 16);
}

template <int K>
double dot(const float *a, const float *b) {
  double sum = 0;
  for (int k = 0; k < K; k++) sum += double(a[k]) * b[k];
  return sum;
}

// mma.m16n8kK. Each four lanes hold a row of A and of D, and a column of B.
template <int K>
void multiply(const Instruction &i, Warp &warp, Mask) {
  constexpr int A = 4, B = A + K / 4, C = B + K / 8;
  float a[16][K], b[8][K];
  for (int l = 0; l < WARP; l++) {
    for (int r = 0; r < K / 4; r++)
      unpack_pair(i.source.kind, warp.operand(i, A + r)[l], &a[l / 4 + r % 2 * 8][l % 4 * 2 + r / 2 * 8]);
    for (int r = 0; r < K / 8; r++)
      unpack_pair(i.source.kind, warp.operand(i, B + r)[l], &b[l / 4][l % 4 * 2 + r * 8]);
  }
  for (int l = 0; l < WARP; l++) {
    double sums[4];
    for (int r = 0; r < 4; r++)
      sums[r] = single(warp.operand(i, C + r)[l]) + dot<K>(a[l / 4 + r / 2 * 8], b[l % 4 * 2 + r % 2]);
    for (int r = 0; r < 4; r++) warp.operand(i, r)[l] = truncated(i, sums[r]);
  }
}

// ldmatrix. Lanes 8m to 8m + 7 give the addresses of the rows of matrix m.
inline void load_matrices(const Instruction &i, Warp &warp, Mask) {
  uint16_t *rows[WARP];
  for (int l = 0; l < 8 * i.results; l++) {
    u64 address = warp.operand(i, i.results)[l] + i.offsets[0];
    rows[l] = reinterpret_cast<uint16_t *>(locate(warp, l, i.space, address, 16, 16, false));
  }
  for (int m = 0; m < i.results; m++)
    for (int l = 0; l < WARP; l++) {
      auto element = [&](int k) -> u32 {
        int row = l / 4, column = l % 4 * 2 + k;
        return i.mode[0] ? rows[8 * m + column][row] : rows[8 * m + row][column];
      };
      warp.operand(i, m)[l] = element(0) | element(1) << 16;
    }
}

// The layout of a wmma fragment is the implementation's own. Here each lane has half a row of A
// or of D, or half a column of B. A float16 fragment has each element twice.
template <bool STORES>
void move_fragment(const Instruction &i, Warp &warp, Mask) {
  int registers = i.count - 2, size = i.type.bytes(), each = 4 / size;
  u64 start = warp.operand(i, STORES ? 0 : registers)[0] + i.offsets[0];
  u64 pitch = u32(warp.operand(i, i.count - 1)[0]) * size;
  if (start % 32 || pitch % 16) fail("A wmma access is misaligned");
  char *lines[16];
  for (int k = 0; k < 16; k++)
    lines[k] = locate(warp, 0, i.space, start + k * pitch, 16 * size, 16, STORES);
  for (int l = 0; l < WARP; l++)
    for (int k = 0; k < registers * each; k++) {
      int line = l / 2, along = l % 2 * 8 + k % 8;
      char *element = i.mode[0] ? lines[along] + line * size : lines[line] + along * size;
      char *held = reinterpret_cast<char *>(&warp.operand(i, STORES + k / each)[l]) + k % each * size;
      memcpy(STORES ? element : held, STORES ? held : element, size);
    }
}

inline void multiply_fragments(const Instruction &i, Warp &warp, Mask) {
  int A = 8, B = A + (i.count - 16) / 2, C = i.count - 8;
  float a[16][16], b[16][16];
  for (int l = 0; l < WARP; l++)
    for (int r = 0; r < 4; r++) {
      unpack_pair(i.source.kind, warp.operand(i, A + r)[l], &a[l / 2][l % 2 * 8 + 2 * r]);
      unpack_pair(i.source.kind, warp.operand(i, B + r)[l], &b[l / 2][l % 2 * 8 + 2 * r]);
    }
  for (int l = 0; l < WARP; l++) {
    double sums[8];
    for (int r = 0; r < 8; r++)
      sums[r] = single(warp.operand(i, C + r)[l]) + dot<16>(a[l / 2], b[l % 2 * 8 + r]);
    for (int r = 0; r < 8; r++) warp.operand(i, r)[l] = truncated(i, sums[r]);
  }
}

// Only libraries of release 0.1.0 use it.
inline void decode_wmma(Statement &s, Instruction &i) {
  s.require({"m16n16k16"});
  int action = s.require({"load", "store", "mma"});
  if (action == 2) {
    s.ignore({"row", "col"});
    s.expect(i.type.bits == 32 && i.source.bits == 32 && s.widths.size() == 4);
    // The float16 form names no type for A and B.
    i.source = s.types.size() == 4 ? s.types[1] : Type{FLOAT, 16};
    i.run = multiply_fragments;
    return;
  }
  int role = s.require({"a", "b", "c", "d"});
  s.expect(i.type.floating() && i.type.bits == (role < 2 ? 16 : 32) && s.widths.size() == 3);
  i.space = decode_space(s);
  i.mode[0] = s.require({"row", "col"}) != (role == 1);
  i.run = action ? move_fragment<true> : move_fragment<false>;
  if (action) i.results = 0;
}

inline bool decode_matrix(Statement &s, Instruction &i) {
  if (s.opcode == "mma") {
    int k = 8 << s.require({"m16n8k8", "m16n8k16"});
    s.expect(s.require({"row", "col"}) == 0 && s.take("col"));
    s.expect(s.types.size() == 4 && s.types[1].bits == 16 && s.widths == std::vector{4, k / 4, k / 8, 4});
    i.source = s.types[1];
    i.run = k == 8 ? multiply<8> : multiply<16>;
  } else if (s.opcode == "ldmatrix") {
    s.require({"m8n8"});
    s.expect(i.type.bits == 16 && i.count == 1 + (1 << s.require({"x1", "x2", "x4"})));
    i.space = decode_space(s), i.mode[0] = s.take("trans");
    i.run = load_matrices;
  } else if (s.opcode == "wmma") {
    decode_wmma(s, i);
  } else {
    return false;
  }
  s.require({"sync"}), s.require({"aligned"});
  return i.flow = ALIGNED, true;
}
