// One instruction as written, from which a decoder takes the modifiers that it understands.
#pragma once
#include "machine.h"

// PTX that the emulator does not know. It is never skipped.
struct Unknown : std::runtime_error {
  using runtime_error::runtime_error;
};

inline bool type_named(const std::string &name, Type &type) {
  static const std::map<std::string, Type> types = {
      {"b8", {BITS, 8}},        {"b16", {BITS, 16}},         {"b32", {BITS, 32}},
      {"b64", {BITS, 64}},      {"u8", {UNSIGNED, 8}},       {"u16", {UNSIGNED, 16}},
      {"u32", {UNSIGNED, 32}},  {"u64", {UNSIGNED, 64}},     {"s8", {SIGNED, 8}},
      {"s16", {SIGNED, 16}},    {"s32", {SIGNED, 32}},       {"s64", {SIGNED, 64}},
      {"f16", {FLOAT, 16}},     {"f32", {FLOAT, 32}},        {"f64", {FLOAT, 64}},
      {"bf16", {BFLOAT, 16}},   {"bf16x2", {BFLOAT, 16, 2}}, {"f16x2", {FLOAT, 16, 2}},
      {"f32x2", {FLOAT, 32, 2}}, {"pred", {PREDICATE, 1}},
  };
  auto found = types.find(name);
  if (found != types.end()) type = found->second;
  return found != types.end();
}

struct Statement {
  std::string opcode;
  std::vector<std::string> modifiers;
  std::vector<Type> types;
  // How many registers each operand has: more than one in `{a, b}` and in `a|b`.
  std::vector<int> widths;

  bool take(const char *modifier) {
    auto found = std::find(modifiers.begin(), modifiers.end(), modifier);
    return found != modifiers.end() && (modifiers.erase(found), true);
  }

  // The position among `choices` of the first such modifier, or -1.
  int choose(std::initializer_list<const char *> choices) {
    for (const std::string &modifier : modifiers)
      for (const char *const &choice : choices)
        if (modifier == choice) return take(choice), &choice - choices.begin();
    return -1;
  }

  int require(std::initializer_list<const char *> choices) {
    int found = choose(choices);
    return expect(found >= 0), found;
  }

  void ignore(std::initializer_list<const char *> choices) {
    while (choose(choices) >= 0) continue;
  }

  void expect(bool known) const {
    if (!known) throw Unknown("this form");
  }

  // So many operands, of one register each.
  void operands(size_t count) const { expect(widths == std::vector<int>(count, 1)); }
};
