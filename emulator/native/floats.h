// Floating-point instructions. The approximate ones err as far as the PTX manual lets them.
#pragma once
#include "integers.h"

inline float single(u64 bits) { return std::bit_cast<float>(u32(bits)); }

inline float from_half(Kind kind, u32 bits) {
  if (kind == BFLOAT) return single(bits << 16);
  u32 magnitude = bits & 0x7FFF;
  float size = magnitude < 0x400 ? int(magnitude) * 0x1p-24f
                                 : single((magnitude << 13) + ((magnitude < 0x7C00 ? 112 : 224) << 23));
  return bits & 0x8000 ? -size : size;
}

// To nearest even, in one rounding.
inline u32 to_half(Kind kind, double value) {
  u64 fraction = kind == BFLOAT ? 7 : 10, least = 1023 - (kind == BFLOAT ? 126 : 14);
  u64 infinity = kind == BFLOAT ? 0x7F80 : 0x7C00;
  double size = std::min(std::fabs(value), 0x1p128);
  u64 exponent = std::max(std::bit_cast<u64>(size) >> 52, least);
  // The sum's last place is the result's, so the addition rounds and leaves the significand there.
  double sum = size + std::bit_cast<double>((exponent + 52 - fraction) << 52);
  u64 bits = ((exponent - least) << fraction) + u32(std::bit_cast<u64>(sum));
  return value != value ? 0x7FFF : std::min(bits, infinity) | std::bit_cast<u64>(value) >> 63 << 15;
}

inline float flushed(const Instruction &i, float value) {
  return i.flushes & (std::fabs(value) < 0x1p-126f) ? std::copysign(0.0f, value) : value;
}

template <class T>
T saturated(const Instruction &i, T value) {
  return !i.saturates ? value : value > 1 ? 1 : value > 0 ? value : 0;
}

// A GPU keeps no NaN's payload in float32.
inline u64 single_result(const Instruction &i, float value) {
  value = saturated(i, flushed(i, value));
  return value != value ? 0x7FFFFFFF : std::bit_cast<u32>(value);
}

inline double read_float(const Instruction &i, Type type, u64 bits) {
  if (type.bits == 64) return std::bit_cast<double>(bits);
  return type.bits == 32 ? flushed(i, single(bits)) : from_half(type.kind, bits);
}

inline u64 float_result(const Instruction &i, double value) {
  if (i.type.bits == 32) return single_result(i, value);
  value = saturated(i, value);
  return i.type.bits == 64 ? std::bit_cast<u64>(value) : to_half(i.type.kind, value);
}

template <class Formula>
u64 in_double(const Instruction &i, u64 a, u64 b, u64 c) {
  u64 result = 0;
  for (int k = 0; k < i.type.packed; k++) {
    auto part = [&](u64 bits) { return read_float(i, i.type, bits >> 16 * k); };
    result |= float_result(i, Formula()(i, part(a), part(b), part(c))) << 16 * k;
  }
  return result;
}

// As a call, it would keep the loop over the lanes from being vectorised.
template <class Formula>
[[gnu::always_inline]] inline u64 in_single(const Instruction &i, u64 a, u64 b, u64 c) {
  auto part = [&](u64 bits) { return flushed(i, single(bits)); };
  return single_result(i, Formula()(i, part(a), part(b), part(c)));
}

// For one float32, for a pair of them, and for the other formats.
template <class Formula>
std::array<Run, 3> arithmetic(Formula) {
  return {LANEWISE(in_single<Formula>(i, a, b, c)),
          LANEWISE(in_single<Formula>(i, a, b, c) | in_single<Formula>(i, a >> 32, b >> 32, c >> 32) << 32),
          LANEWISE(in_double<Formula>(i, a, b, c))};
}

#define ARITHMETIC(...) \
  arithmetic([](const Instruction &i, auto a, auto b, auto c) -> decltype(a) { return __VA_ARGS__; })

template <class T>
T smaller(bool keeps_nan, T a, T b) {
  if (a != a || b != b) return keeps_nan ? a + b : a != a ? b : a;
  return a < b || (a == b && std::signbit(a)) ? a : b;
}

// A float32 up to `error` from `exact`. Equal inputs err equally, as on a GPU. Zero, one and
// infinity stay exact.
inline float perturbed(double exact, double error) {
  float nearest = exact;
  if (nearest == 0 || std::fabs(exact) == 1 || !std::isfinite(nearest)) return nearest;
  u64 hash = std::bit_cast<u64>(exact) * 0x9E3779B97F4A7C15;
  double aim = exact + error * (int((hash >> 40) % 5) - 2) / 2;
  float result = aim;
  return std::fabs(result - exact) > error ? std::nextafter(result, nearest) : result;
}

inline float within_ulps(double exact, int ulps) {
  double binade = std::bit_cast<double>(std::bit_cast<u64>(exact) & u64(0x7FF) << 52);
  return perturbed(exact, ulps * 0x1p-23 * std::max(binade, 0x1p-126));
}

inline float within_share(double exact, double share) {
  return perturbed(exact, std::fabs(exact) * share);
}

// The reciprocal of a power of two is exact.
inline float rough_quotient(double a, double b, int ulps) {
  return std::bit_cast<u64>(b) << 12 ? within_ulps(a / b, ulps) : a / b;
}

inline float rough_log2(double a) {
  return a > 0.5 && a < 2 ? perturbed(std::log2(a), 0x1p-22) : within_share(std::log2(a), 0x1p-22);
}

inline float rough_tanh(double a) {
  return std::fabs(a) < 0x1p-126 ? a : std::clamp(within_share(std::tanh(a), 0x1p-11), -1.0f, 1.0f);
}

#define APPROXIMATE(...)                                         \
  lanewise([](const Instruction &i, u64 x, u64 y, u64, u64) {    \
    double a = flushed(i, single(x)), b = flushed(i, single(y)); \
    return single_result(i, __VA_ARGS__);                        \
  })

inline Run decode_approximate(Statement &s, Instruction &i, bool full_range) {
  static const std::map<std::string, Run> forms = {
      {"ex2", APPROXIMATE(within_ulps(std::exp2(a), 2))},
      {"lg2", APPROXIMATE(rough_log2(a))},
      {"rcp", APPROXIMATE(rough_quotient(1, a, 1))},
      {"div", APPROXIMATE(std::fabs(b) > 0x1p126 ? a * std::copysign(0.0, b) : rough_quotient(a, b, 2))},
      {"sqrt", APPROXIMATE(within_share(std::sqrt(a), 0x1p-23))},
      {"rsqrt", APPROXIMATE(within_share(1 / std::sqrt(a), std::exp2(-22.9)))},
      {"tanh", APPROXIMATE(rough_tanh(a))},
  };
  s.expect(i.type.bits == 32 && forms.count(s.opcode));
  s.operands(s.opcode == "div" ? 3 : 2);
  return full_range ? APPROXIMATE(rough_quotient(a, b, 2)) : forms.at(s.opcode);
}

inline u64 to_integer(Type type, double value) {
  if (value != value) return type.bits == 64 ? u64(1) << 63 : 0;
  int bits = type.bits - (type.kind == SIGNED);
  if (value >= std::ldexp(1, bits)) return low_bits(bits);
  if (value >= 0) return value;
  return type.kind == SIGNED ? i64(std::max(value, -std::ldexp(1, bits))) : 0;
}

inline u64 from_integer(const Instruction &i, u64 bits) {
  // A long double holds any integer, so there is one rounding.
  long double value = i.source.kind == SIGNED ? (long double)i64(bits) : (long double)bits;
  return i.type.bits == 32 ? single_result(i, value) : float_result(i, value);
}

inline Run decode_conversion(Statement &s, Instruction &i, bool to_whole_number) {
  s.operands(1 + i.type.packed);
  s.expect(i.source.packed == 1);
  if (!i.source.floating()) return LANEWISE(from_integer(i, i.source.extend(a)));
  if (!i.type.floating()) return LANEWISE(to_integer(i.type, std::rint(read_float(i, i.source, a))));
  if (to_whole_number) return LANEWISE(float_result(i, std::rint(read_float(i, i.source, a))));
  if (i.type.packed == 2)
    return LANEWISE(float_result(i, single(a)) << 16 | float_result(i, single(b)));
  if (i.source.kind == BFLOAT && i.type.bits == 32 && !i.flushes) return LANEWISE(a << 16);
  return LANEWISE(float_result(i, read_float(i, i.source, a)));
}

inline bool decode_float(Statement &s, Instruction &i) {
  static const std::map<std::string, std::pair<int, std::array<Run, 3>>> exact = {
      {"add", {3, ARITHMETIC(a + b)}},
      {"sub", {3, ARITHMETIC(a - b)}},
      {"mul", {3, ARITHMETIC(a * b)}},
      {"fma", {4, ARITHMETIC(std::fma(a, b, c))}},
      {"div", {3, ARITHMETIC(a / b)}},
      {"rcp", {2, ARITHMETIC(1 / a)}},
      {"sqrt", {2, ARITHMETIC(std::sqrt(a))}},
      {"neg", {2, ARITHMETIC(-a)}},
      {"abs", {2, ARITHMETIC(std::fabs(a))}},
      {"copysign", {3, ARITHMETIC(std::copysign(b, a))}},
      {"min", {3, ARITHMETIC(smaller(i.mode[0], a, b))}},
      {"max", {3, ARITHMETIC(-smaller(i.mode[0], -a, -b))}},
  };
  if (s.opcode == "mov" || s.opcode == "selp" || !(i.type.floating() || i.source.floating()))
    return false;
  s.expect(s.types.size() == (s.opcode == "cvt" ? 2 : 1));
  i.flushes = s.take("ftz"), i.saturates = s.take("sat");
  int rounding = s.choose({"rn", "rz", "rm", "rp", "rni", "rzi", "rmi", "rpi"});
  if (rounding >= 0)
    i.rounding = std::array{FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD}[rounding % 4];
  if (i.type.floating() && i.type.bits == 16) s.expect(i.rounding == FE_TONEAREST && !i.flushes);
  if (s.opcode == "cvt") return i.run = decode_conversion(s, i, rounding >= 4);
  if (int form = s.choose({"approx", "full"}); form >= 0) return i.run = decode_approximate(s, i, form);
  if (s.opcode == "setp") {
    decode_comparison(s, i);
    return i.run = LANEWISE(compared(i, read_float(i, i.type, a), read_float(i, i.type, b), c));
  }
  auto found = exact.find(s.opcode);
  if (found == exact.end()) return false;
  if (s.opcode == "min" || s.opcode == "max") i.mode[0] = s.take("NaN");
  s.operands(found->second.first);
  return i.run = found->second.second[i.type.bits == 32 ? i.type.packed - 1 : 2];
}
