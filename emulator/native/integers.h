// Integer, bit and predicate instructions, and moves.
#pragma once
#include "statement.h"

// An instruction whose result, in each lane, is `Formula` of that lane's next four operands.
template <class Formula>
Run lanewise(Formula) {
  return [](const Instruction &i, Warp &warp, Mask mask) {
    Register &a = warp.operand(i, 1), &b = warp.operand(i, 2), &c = warp.operand(i, 3),
             &d = warp.operand(i, 4), &result = warp.operand(i, 0);
    if (mask != ALL_LANES) {
      EACH_LANE(l, mask) result[l] = Formula()(i, a[l], b[l], c[l], d[l]);
      return;
    }
#pragma GCC ivdep
    for (int l = 0; l < WARP; l++) result[l] = Formula()(i, a[l], b[l], c[l], d[l]);
  };
}

#define LANEWISE(...) \
  lanewise([](const Instruction &i, u64 a, u64 b, u64 c, u64 d) -> u64 { return __VA_ARGS__; })

// A signed number that sorts as the value does.
inline i64 order(Type type, u64 value) {
  return value << (64 - type.bits) ^ u64(type.kind != SIGNED) << 63;
}

inline u64 high_half(Type type, u64 a, u64 b) {
  if (type.bits < 64) return type.extend(a) * type.extend(b) >> type.bits;
  return type.kind == SIGNED ? __int128(i64(a)) * i64(b) >> 64 : (unsigned __int128)a * b >> 64;
}

inline u64 quotient(Type type, u64 a, u64 b) {
  a = type.extend(a), b = type.extend(b);
  if (!b) fail("An integer was divided by zero");
  return type.kind != SIGNED ? a / b : i64(b) == -1 ? -a : i64(a) / i64(b);
}

inline u64 shift_right(Type type, u64 value, u32 count) {
  if (type.kind == SIGNED) return i64(type.extend(value)) >> std::min(count, 63u);
  return count < 64 ? type.extend(value) >> count : 0;
}

inline u64 low_bits(u32 count) { return count < 64 ? (u64(1) << count) - 1 : ~u64(0); }

inline u64 extract_field(Type type, u64 value, uint8_t start, uint8_t length) {
  u64 field = shift_right(type, value, start), kept = low_bits(length);
  bool negative = type.kind == SIGNED && length && field >> std::min(length - 1, 63) & 1;
  return negative ? field | ~kept : field & kept;
}

inline u64 insert_field(u64 field, u64 into, uint8_t start, uint8_t length) {
  return start < 64 ? into ^ ((into ^ field << start) & low_bits(length) << start) : into;
}

inline u64 joined(u32 low, u32 high) { return u64(high) << 32 | low; }

inline u32 permute(u64 bytes, u32 selectors) {
  u32 result = 0;
  for (int k = 0; k < 4; k++, selectors >>= 4) {
    u32 byte = bytes >> 8 * (selectors & 7) & 0xFF;
    result |= (selectors & 8 ? (byte >> 7) * 0xFF : byte) << 8 * k;
  }
  return result;
}

inline u32 funnel_shift(bool right, bool clamps, u64 both, u32 count) {
  count = clamps ? std::min(count, 32u) : count & 31;
  return right ? both >> count : both << count >> 32;
}

inline u64 look_up_bits(u64 a, u64 b, u64 c, u64 table) {
  u64 result = 0;
  for (int k = 0; k < 8; k++)
    if (table >> k & 1) result |= (k & 4 ? a : ~a) & (k & 2 ? b : ~b) & (k & 1 ? c : ~c);
  return result;
}

// A comparison is the set of the relations for which it holds.
enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

template <class T>
u64 compared(const Instruction &i, T a, T b, u64 other) {
  int relation = a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED;
  return i.mode[1] >> (2 * ((i.mode[0] & relation) != 0) + (other & 1)) & 1;
}

inline void decode_comparison(Statement &s, Instruction &i) {
  int unsigned_form = s.choose({"lo", "ls", "hi", "hs"});
  i.mode[0] = unsigned_form >= 0
                  ? std::array{1, 3, 4, 6}[unsigned_form]
                  : s.require({"", "lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ",
                               "leu", "gtu", "neu", "geu"});
  // A truth table over the comparison and a further predicate.
  int logic = s.choose({"and", "or", "xor"}), table = std::array{12, 8, 14, 6}[logic + 1];
  i.mode[1] = s.take("!") ? (table & 5) << 1 | (table & 10) >> 1 : table;
  s.operands(logic < 0 ? 3 : 4);
}

inline Run decode_move(Statement &s, Instruction &i) {
  s.expect(s.widths.size() == 2 && (s.widths[0] == 1 || s.widths[1] == 1));
  if (i.count == 2) return LANEWISE(a);
  i.source = {BITS, i.type.bits / (i.count - 1)};
  if (s.widths[0] == 1)
    return [](const Instruction &i, Warp &warp, Mask mask) {
      EACH_LANE(l, mask) {
        u64 whole = 0;
        for (int k = 1; k < i.count; k++)
          whole |= i.source.extend(warp.operand(i, k)[l]) << (k - 1) * i.source.bits;
        warp.operand(i, 0)[l] = whole;
      }
    };
  return [](const Instruction &i, Warp &warp, Mask mask) {
    EACH_LANE(l, mask) {
      u64 whole = warp.operand(i, i.results)[l];
      for (int k = 0; k < i.results; k++) warp.operand(i, k)[l] = whole >> k * i.source.bits;
    }
  };
}

inline Run decode_product(Statement &s, Instruction &i) {
  // A mul is a mad with nothing to add.
  i.mode[0] = s.opcode == "mad" ? -1 : 0;
  s.operands(s.opcode == "mad" ? 4 : 3);
  return std::array{
      LANEWISE(a * b + (c & i64(i.mode[0]))),
      LANEWISE(high_half(i.type, a, b) + (c & i64(i.mode[0]))),
      LANEWISE(i.type.extend(a) * i.type.extend(b) + (c & i64(i.mode[0]))),
  }[s.require({"lo", "hi", "wide"})];
}

inline bool decode_integer(Statement &s, Instruction &i) {
  static const std::map<std::string, std::pair<int, Run>> plain = {
      {"add", {3, LANEWISE(a + b)}},
      {"sub", {3, LANEWISE(a - b)}},
      {"neg", {2, LANEWISE(-a)}},
      {"abs", {2, LANEWISE(order(i.type, a) < 0 ? -a : a)}},
      {"min", {3, LANEWISE(order(i.type, a) < order(i.type, b) ? a : b)}},
      {"max", {3, LANEWISE(order(i.type, a) > order(i.type, b) ? a : b)}},
      {"div", {3, LANEWISE(quotient(i.type, a, b))}},
      {"rem", {3, LANEWISE(a - quotient(i.type, a, b) * b)}},
      {"and", {3, LANEWISE(a & b)}},
      {"or", {3, LANEWISE(a | b)}},
      {"xor", {3, LANEWISE(a ^ b)}},
      {"not", {2, LANEWISE(~a)}},
      {"lop3", {5, LANEWISE(look_up_bits(a, b, c, d))}},
      {"shl", {3, LANEWISE(u32(b) < 64 ? a << u32(b) : 0)}},
      {"shr", {3, LANEWISE(shift_right(i.type, a, b))}},
      {"shf", {4, LANEWISE(funnel_shift(i.mode[0], i.mode[1], joined(a, b), c))}},
      {"prmt", {4, LANEWISE(permute(joined(a, b), c))}},
      {"bfe", {4, LANEWISE(extract_field(i.type, a, b, c))}},
      {"bfi", {5, LANEWISE(insert_field(a, b, c, d))}},
      {"popc", {2, LANEWISE(std::popcount(i.type.extend(a)))}},
      {"clz", {2, LANEWISE(i.type.bits - std::bit_width(i.type.extend(a)))}},
      {"selp", {4, LANEWISE(c & 1 ? a : b)}},
      {"cvt", {2, LANEWISE(i.type.extend(i.source.extend(a)))}},
  };
  if (s.types.size() != (s.opcode == "cvt" ? 2 : 1)) return false;
  if (s.opcode == "mov") return i.run = decode_move(s, i);
  if (i.type.floating() && s.opcode != "selp") return false;
  if (s.opcode == "mul" || s.opcode == "mad") return i.run = decode_product(s, i);
  if (s.opcode == "setp") {
    decode_comparison(s, i);
    return i.run = LANEWISE(compared(i, order(i.type, a), order(i.type, b), c));
  }
  if (s.opcode == "shf") i.mode[0] = s.require({"l", "r"}), i.mode[1] = s.require({"wrap", "clamp"});
  auto found = plain.find(s.opcode);
  if (found == plain.end()) return false;
  s.operands(found->second.first);
  return i.run = found->second.second;
}
