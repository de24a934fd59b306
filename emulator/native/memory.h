// Loads, stores and asynchronous copies. Global memory is the host's, between guard pages.
#pragma once
#include "integers.h"

// A generic address has its space in its top byte, unless it is global.
constexpr int SPACE_SHIFT = 56;

struct Access {
  Space space;
  u64 address;
  u32 size;
  bool writes;
};

// While a launch is profiled, the accesses of the current instruction.
inline std::vector<Access> *accesses;

// `size` bytes of the host's memory. The address must be a multiple of `alignment`.
inline char *locate(Warp &warp, int lane, Space space, u64 address, u32 size, u32 alignment,
                    bool writes) {
  if (space == GENERIC) {
    u64 tag = address >> SPACE_SHIFT;
    space = tag == SHARED || tag == LOCAL ? Space(tag) : GLOBAL;
  }
  if (address & (alignment - 1)) fail("An address is misaligned");
  if (accesses && size) accesses->push_back({space, address, size, writes});
  if (space == GLOBAL && warp.early >> lane & 1)
    fail("Global memory is touched before griddepcontrol.wait");
  if (space == GLOBAL) return reinterpret_cast<char *>(address);
  Block &block = *warp.block;
  if (space == PARAMETER) return reinterpret_cast<char *>(block.parameters.data()) + address;
  u32 number = u32(address) >> VARIABLE_BITS;
  const Variable &variable = block.variables[number < block.variables.size() ? number : 0];
  u64 offset = u32((address & low_bits(VARIABLE_BITS)) - variable.first);
  if (variable.space != space || offset + size > variable.size)
    fail("An address is outside its shared or local array");
  char *storage = space == SHARED ? block.shared.data()
                                  : warp.local.data() + lane * block.kernel->local_bytes;
  return storage + variable.start + offset;
}

template <class T>
void load(const Instruction &i, Warp &warp, Mask mask) {
  u32 size = i.mode[0] * sizeof(T);
  EACH_LANE(l, mask) {
    u64 address = warp.operand(i, i.mode[0])[l] + i.offsets[0];
    T *from = reinterpret_cast<T *>(locate(warp, l, i.space, address, size, size, false));
    for (int k = 0; k < i.mode[0]; k++) warp.operand(i, k)[l] = i.type.extend(from[k]);
  }
}

template <class T>
void store(const Instruction &i, Warp &warp, Mask mask) {
  u32 size = i.mode[0] * sizeof(T);
  EACH_LANE(l, mask) {
    u64 address = warp.operand(i, 0)[l] + i.offsets[0];
    T *to = reinterpret_cast<T *>(locate(warp, l, i.space, address, size, size, true));
    for (int k = 0; k < i.mode[0]; k++) to[k] = warp.operand(i, 1 + k)[l];
  }
}

// The destination is poison from now until the wait, so a use before that, or a late use of what
// it held, shows in the results.
inline void start_copy(const Instruction &i, Warp &warp, Mask mask) {
  EACH_LANE(l, mask) {
    u32 size = warp.operand(i, 2)[l], taken = i.count > 3 ? warp.operand(i, 3)[l] : size;
    if (size > sizeof(Copy::data) || taken > size) fail("A copy's source is larger than the copy");
    u64 to = warp.operand(i, 0)[l] + i.offsets[0], from = warp.operand(i, 1)[l] + i.offsets[1];
    Copy copy = {locate(warp, l, SHARED, to, size, size, true), {}, int(size), warp.groups[l]};
    if (taken) memcpy(copy.data, locate(warp, l, GLOBAL, from, taken, size, false), taken);
    memset(copy.to, POISON, size);
    warp.copies[l].push_back(copy);
  }
}

inline void commit_copies(const Instruction &, Warp &warp, Mask mask) {
  EACH_LANE(l, mask) warp.groups[l]++;
}

inline void wait_for_copies(const Instruction &i, Warp &warp, Mask mask) {
  if (!i.count) commit_copies(i, warp, mask);
  EACH_LANE(l, mask) {
    int complete = warp.groups[l] - (i.count ? warp.operand(i, 0)[l] : 0);
    std::erase_if(warp.copies[l], [&](const Copy &copy) {
      return copy.group < complete && memcpy(copy.to, copy.data, copy.size);
    });
  }
}

inline Space decode_space(Statement &s) {
  if (s.take("shared::cta")) return SHARED;
  return Space(1 + s.choose({"global", "shared", "local", "param"}));
}

inline void decode_access(Statement &s, Instruction &i, bool stores) {
  i.space = decode_space(s);
  i.mode[0] = 1 << (1 + s.choose({"v2", "v4", "v8"}));
  // There is no cache.
  s.ignore({"nc", "weak", "volatile", "ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  s.expect(s.types.size() == 1 && s.widths.size() == 2 && s.widths[stores] == i.mode[0]);
  Run forms[2][4] = {{load<uint8_t>, load<uint16_t>, load<u32>, load<u64>},
                     {store<uint8_t>, store<uint16_t>, store<u32>, store<u64>}};
  i.run = forms[stores][std::countr_zero(u32(i.type.bytes()))];
}

inline void decode_copy(Statement &s, Instruction &i) {
  s.require({"async"});
  i.results = 0;
  if (s.take("commit_group")) {
    s.operands(0), i.run = commit_copies;
  } else if (int form = s.choose({"wait_all", "wait_group"}); form >= 0) {
    s.operands(form), i.run = wait_for_copies;
  } else {
    s.require({"shared", "shared::cta"}), s.require({"global"}), s.ignore({"ca", "cg"});
    s.expect(i.count == 3 || i.count == 4);
    i.run = start_copy;
  }
}

inline bool decode_memory(Statement &s, Instruction &i) {
  if (s.opcode == "ld" || s.opcode == "st") {
    decode_access(s, i, s.opcode == "st");
  } else if (s.opcode == "cp") {
    decode_copy(s, i);
  } else if (s.opcode == "cvta") {
    bool to_space = s.take("to");
    i.space = decode_space(s), s.operands(2);
    if (i.space == GLOBAL) i.run = LANEWISE(a);
    else i.run = to_space ? LANEWISE(u32(a)) : LANEWISE(u32(a) | u64(i.space) << SPACE_SHIFT);
  } else if (s.opcode == "griddepcontrol" && s.take("wait")) {
    i.results = 0, i.run = [](const Instruction &, Warp &warp, Mask mask) { warp.early &= ~mask; };
  } else if (s.opcode == "prefetch" || s.opcode == "griddepcontrol") {
    // There is no cache, and one launch ends before the next begins.
    s.modifiers.clear(), i.results = 0;
  } else {
    return false;
  }
  return true;
}
