// Barriers, shuffles and votes. The scheduler has gathered the lanes before any of these runs.
#pragma once
#include "statement.h"

enum { UP, DOWN, BUTTERFLY, INDEXED };

inline void shuffle(const Instruction &i, Warp &warp, Mask mask) {
  Register values = warp.operand(i, i.results);
  EACH_LANE(l, mask) {
    int lane = l, step = warp.operand(i, i.results + 1)[l] & 31;
    int control = warp.operand(i, i.results + 2)[l], segment = control >> 8 & 31;
    int limit = (lane & segment) | (control & 31 & ~segment);
    int from = std::array{lane - step, lane + step, lane ^ step,
                          (lane & segment) | (step & ~segment)}[i.mode[0]];
    bool inside = i.mode[0] == UP ? from >= limit : from <= limit;
    if (!inside) from = lane;
    // A lane that takes no part has no value to give.
    warp.operand(i, 0)[l] = mask >> from & 1 ? values[from] : ~u64(0);
    if (i.results == 2) warp.operand(i, 1)[l] = inside;
  }
}

inline void vote(const Instruction &i, Warp &warp, Mask mask) {
  Mask ayes = 0;
  EACH_LANE(l, mask) ayes |= ((warp.operand(i, 1)[l] ^ i.mode[1]) & 1) << l;
  u32 result = std::array<u32, 4>{ayes == mask, ayes != 0, ayes == mask || !ayes, ayes}[i.mode[0]];
  EACH_LANE(l, mask) warp.operand(i, 0)[l] = result;
}

inline bool decode_collective(Statement &s, Instruction &i) {
  if (s.opcode == "activemask") {
    s.operands(1), i.flow = GATHER;
    return i.run = [](const Instruction &i, Warp &warp, Mask mask) {
      EACH_LANE(l, mask) warp.operand(i, 0)[l] = mask;
    };
  }
  if (s.opcode == "shfl") {
    s.expect(s.widths.size() == 5);
    i.mode[0] = s.require({"up", "down", "bfly", "idx"});
    i.flow = COLLECTIVE, i.run = shuffle;
  } else if (s.opcode == "vote") {
    s.operands(3);
    i.mode[0] = s.require({"all", "any", "uni", "ballot"}), i.mode[1] = s.take("!");
    i.flow = COLLECTIVE, i.run = vote;
  } else if (s.opcode == "bar" || s.opcode == "barrier") {
    s.operands(1), s.ignore({"cta", "aligned"});
    i.flow = s.take("warp") ? COLLECTIVE : BARRIER, i.results = 0;
  } else {
    return false;
  }
  return s.require({"sync"}), true;
}
