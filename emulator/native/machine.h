// What the parts of the PTX interpreter share: decoded kernels, and the state of a warp.
#pragma once
#include <algorithm>
#include <array>
#include <bit>
#include <cfenv>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;
using Mask = u32;  // One bit for each lane.

constexpr int WARP = 32;
constexpr Mask ALL_LANES = ~0u;
// What undefined memory and results hold: a NaN in every float format, and -1 as an index.
constexpr int POISON = 0xFF;

#define EACH_LANE(lane, mask) \
  for (Mask rest_ = mask, lane; rest_ && (lane = std::countr_zero(rest_), true); rest_ &= rest_ - 1)

// A narrow value lies in the low bits. The rest are arbitrary, so whoever reads it drops them.
struct alignas(64) Register : std::array<u64, WARP> {};

// The registers that every kernel has. The first takes the results that an instruction discards.
enum { SINK, THREAD, LANE, BLOCK, THREADS, BLOCKS, FIRST_DECLARED };

enum Kind { BITS, UNSIGNED, SIGNED, FLOAT, BFLOAT, PREDICATE };

struct Type {
  Kind kind = BITS;
  int bits = 64, packed = 1;

  bool floating() const { return kind == FLOAT || kind == BFLOAT; }
  int bytes() const { return bits * packed / 8; }
  u64 extend(u64 value) const {
    int spare = 64 - bits * packed;
    return kind == SIGNED ? i64(value << spare) >> spare : value << spare >> spare;
  }
};

enum Space { GENERIC, GLOBAL, SHARED, LOCAL, PARAMETER };

// A COLLECTIVE waits for the lanes that its last operand names, an ALIGNED instruction for all 32,
// and a GATHER for all that can get there.
enum Flow { NEXT, BRANCH, EXIT, BARRIER, COLLECTIVE, ALIGNED, GATHER };

struct Instruction;
struct Warp;
using Run = void (*)(const Instruction &, Warp &, Mask);

struct Instruction {
  Run run = [](const Instruction &, Warp &, Mask) {};
  Flow flow = NEXT;
  int guard = -1, rounding = FE_TONEAREST;
  bool guard_negated = false, flushes = false, saturates = false;
  // Where it comes in an order in which a join follows all the branches that lead to it.
  int rank = 0;
  // The operands' registers, in the order written. Constants have registers too.
  int count = 0, results = 0, at[32] = {};
  Type type, source;
  Space space = GENERIC;
  // What `run` needs besides: a comparison, a vector's length, a matrix's shape.
  int mode[4] = {};
  i64 offsets[2] = {};
  int target = 0, line = 0;
  std::string name;
};

// Each shared or local variable has a megabyte of addresses, so leaving one never enters another.
constexpr int VARIABLE_BITS = 20;

struct Variable {
  Space space;
  u32 start, size, first = 0;  // In its storage, in bytes; and its offset in its megabyte.
};

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  int registers = FIRST_DECLARED;
  std::map<u64, int> constants;
  // The first stands for the null address, and the second for dynamic shared memory.
  std::vector<Variable> variables = {{GENERIC, 0, 0}, {SHARED, 0, 0}};
  std::vector<int> parameter_bytes;
  u32 shared_bytes = 0, local_bytes = 0, max_threads = 1024;
};

constexpr int DYNAMIC_SHARED = 1;

struct Block {
  const Kernel *kernel;
  std::vector<Variable> variables;
  std::vector<u64> parameters;
  std::vector<char> shared;
  // Under programmatic dependent launch, the kernel ahead may still be running.
  bool starts_early = false;
};

// Lanes that are at the same instruction.
struct Path {
  int next;
  Mask lanes;
};

// A cp.async that has not landed yet.
struct Copy {
  char *to, data[16];
  int size, group;
};

struct Warp {
  Block *block;
  std::vector<Register> registers;
  std::vector<char> local;
  Mask live;
  Mask early;  // The lanes that must wait for the kernel ahead before they touch global memory.
  std::vector<Path> ready, waiting;
  std::vector<Copy> copies[WARP];
  int groups[WARP];

  Register &operand(const Instruction &i, int position) { return registers[i.at[position]]; }
};

// For messages.
inline const Kernel *running_kernel;
inline const Instruction *running;

inline void say(const char *fault) {
  fprintf(stderr, "%s, at line %d of the PTX (%s in %s).\n", fault, running->line,
          running->name.c_str(), running_kernel->name.c_str());
}

// A fault ends the process, as a CPU kernel's does.
[[noreturn]] inline void fail(const char *fault) {
  say(fault);
  abort();
}
