// PTX text to kernels.
#pragma once
#include "collectives.h"
#include "floats.h"
#include "integers.h"
#include "matrices.h"
#include "memory.h"

inline void decode(Statement &s, Instruction &i) {
  if (s.opcode == "bra") {
    s.take("uni"), i.flow = BRANCH;
  } else if (s.opcode == "ret" || s.opcode == "exit") {
    i.flow = EXIT;
  } else if (s.opcode == "trap") {
    i.run = [](const Instruction &, Warp &, Mask) { fail("The kernel trapped"); };
  } else if (!decode_memory(s, i) && !decode_collective(s, i) && !decode_matrix(s, i) &&
             !decode_float(s, i) && !decode_integer(s, i)) {
    throw Unknown("this instruction");
  }
  if (!s.modifiers.empty()) throw Unknown("the modifier " + s.modifiers[0]);
}

// Reverse postorder. Later successors are explored first, which keeps a loop before its exit.
inline void rank(std::vector<Instruction> &code) {
  std::vector<bool> seen(code.size());
  std::vector<int> trail = {0};
  for (int rank = code.size(); !trail.empty();) {
    int at = trail.back(), next = -1;
    Instruction &i = code[at];
    seen[at] = true;
    if ((i.guard >= 0 || (i.flow != BRANCH && i.flow != EXIT)) && !seen[at + 1]) next = at + 1;
    if (i.flow == BRANCH && !seen[i.target]) next = std::max(next, i.target);
    if (next >= 0) trail.push_back(next);
    else i.rank = --rank, trail.pop_back();
  }
}

class Parser {
 public:
  // The PTX's version and target, as 10 * major + minor.
  int version = 0, sm = 0;
  std::map<std::string, Kernel> kernels;

  explicit Parser(const char *text) : rest(text) {
    try {
      for (advance(); !token.empty();) top_level();
    } catch (const std::exception &error) {
      throw Unknown("PTX that the emulator does not know: " + std::string(error.what()) + " (" +
                    context + ", line " + std::to_string(line) + ")");
    }
  }

 private:
  // A register that is declared has no place until it is used. `%r<9>` is kept as `%r<`.
  using Scope = std::map<std::string, int>;

  const char *rest;
  std::string token, context;
  int line = 1;
  Kernel *kernel;
  std::vector<Scope> scopes;
  std::vector<std::string> dynamic_arrays;
  std::map<std::string, int> labels;
  std::map<int, std::string> branches;

  static bool in_word(const char *c) {
    return isalnum(*c) || (*c && strchr("_$%.", *c)) || (*c == ':' && (c[1] == ':' || c[-1] == ':'));
  }

  std::string advance() {
    while (isspace(*rest) || !strncmp(rest, "//", 2))
      if (*rest == '/') rest += strcspn(rest, "\n");
      else line += *rest++ == '\n';
    const char *start = rest;
    while (in_word(rest)) rest++;
    if (rest == start && *rest) rest++;
    return std::exchange(token, std::string(start, rest));
  }

  bool accept(const char *text) { return token == text && (advance(), true); }

  void require(const char *text) {
    if (!accept(text)) throw Unknown("'" + token + "' in place of '" + text + "'");
  }

  void skip_to(const char *text) {
    while (token != text && !token.empty()) advance();
    require(text);
  }

  void skip_line() {
    rest += strcspn(rest, "\n");
    advance();
  }

  i64 number() { return accept("-") ? -number() : std::stoull(advance(), nullptr, 0); }

  void top_level() {
    context = token;
    if (accept(".version")) version = std::lround(std::stod(advance()) * 10);
    else if (accept(".target")) sm = std::stoi(advance().substr(3));
    else if (accept(".address_size")) require("64");
    else if (token == ".file") skip_line();
    else if (accept(".entry")) entry();
    // Headers leave constants behind. A kernel that used one would fail on its name.
    else if (accept(".global") || accept(".const")) skip_to(";");
    else if (accept(".extern")) require(".shared"), dynamic_arrays.push_back(declaration().name), require(";");
    else require(".visible");
  }

  struct Declaration {
    std::string name;
    u32 bytes = 0, alignment = 1;
  };

  Declaration declaration() {
    Declaration found;
    for (Type type; token[0] == '.';)
      if (accept(".align")) found.alignment = number();
      else if (type_named(advance().substr(1), type)) found.bytes = type.bytes();
    found.name = advance();
    while (accept("[")) found.bytes *= token == "]" ? 0 : number(), require("]");
    return found;
  }

  int constant(u64 value) {
    auto [found, fresh] = kernel->constants.try_emplace(value, kernel->registers);
    return kernel->registers += fresh, found->second;
  }

  void entry() {
    kernel = &kernels[token];
    kernel->name = advance();
    labels.clear(), branches.clear();
    scopes = {{{"_", SINK}, {"%tid.x", THREAD}, {"%laneid", LANE}, {"%ctaid.x", BLOCK},
               {"%ntid.x", THREADS}, {"%nctaid.x", BLOCKS}, {"WARP_SZ", constant(WARP)}}};
    for (const std::string &name : dynamic_arrays)
      scopes[0][name] = constant(DYNAMIC_SHARED << VARIABLE_BITS);
    for (require("("); !accept(")"); accept(",")) {
      require(".param");
      Declaration parameter = declaration();
      if (parameter.bytes > 8) throw Unknown("a parameter of over 8 bytes");
      scopes[0][parameter.name] = constant(8 * kernel->parameter_bytes.size());
      kernel->parameter_bytes.push_back(parameter.bytes);
    }
    while (token != "{")
      if (accept(".maxntid")) for (kernel->max_threads = number(); accept(",");) kernel->max_threads *= number();
      else if (accept(".minnctapersm") || accept(".maxnreg")) number();
      else throw Unknown(token);
    do body_item();
    while (scopes.size() > 1);
    kernel->code.emplace_back().flow = EXIT;
    for (auto &[at, label] : branches) kernel->code[at].target = labels.at(label);
    rank(kernel->code);
  }

  void body_item() {
    context = token;
    if (accept("{")) scopes.emplace_back();
    else if (accept("}")) scopes.pop_back();
    else if (accept(";")) return;
    else if (token == ".loc") skip_line();
    else if (accept(".pragma")) skip_to(";");
    else if (token.starts_with(".reg")) registers();
    else if (accept(".shared")) variable(SHARED, kernel->shared_bytes);
    else if (accept(".local")) variable(LOCAL, kernel->local_bytes);
    else instruction();
  }

  void registers() {
    while (token[0] == '.') advance();
    do {
      std::string name = advance();
      if (accept("<")) name += "<", skip_to(">");
      scopes.back()[name] = -1;
    } while (accept(","));
  }

  void variable(Space space, u32 &total) {
    Declaration found = declaration();
    // No better aligned than it asks to be, so that an access that assumes more is caught.
    u64 address = kernel->variables.size() << VARIABLE_BITS | found.alignment;
    scopes.back()[found.name] = constant(address);
    kernel->variables.push_back({space, total, found.bytes, found.alignment});
    total += found.bytes;
  }

  int named(const std::string &name) {
    std::string family = name.substr(0, name.find_last_not_of("0123456789") + 1) + "<";
    for (auto scope = scopes.rbegin(); scope != scopes.rend(); scope++)
      if (scope->count(name) || scope->count(family)) {
        int &place = scope->try_emplace(name, -1).first->second;
        return place < 0 ? place = kernel->registers++ : place;
      }
    throw Unknown("the name '" + name + "'");
  }

  int value(const Statement &s) {
    if (token != "-" && !isdigit(token[0])) return named(advance());
    if (token.size() > 2 && token[0] == '0' && strchr("fFdD", token[1]))
      return constant(std::stoull(advance().substr(2), nullptr, 16));
    bool negative = accept("-");
    if (token.find('.') == token.npos) return constant(negative ? -number() : number());
    double real = std::stod(advance()) * (negative ? -1 : 1);
    bool wide = !s.types.empty() && s.types.back().bits == 64;
    return constant(wide ? std::bit_cast<u64>(real) : std::bit_cast<u32>(float(real)));
  }

  void operands(Statement &s, Instruction &i) {
    for (int addresses = 0; token != ";"; accept(",")) {
      int before = i.count;
      auto add = [&] { s.expect(i.count < 32), i.at[i.count++] = value(s); };
      if (accept("[")) {
        add(), s.expect(addresses < 2);
        i.offsets[addresses++] = accept("+") || token == "-" ? number() : 0;
        require("]");
      } else if (accept("{")) {
        for (; !accept("}"); accept(",")) add();
      } else {
        if (accept("!")) s.modifiers.push_back("!");
        do add();
        while (accept("|"));
      }
      s.widths.push_back(i.count - before);
    }
  }

  void instruction() {
    Instruction i;
    Statement s;
    i.line = line;
    if (accept("@")) i.guard_negated = accept("!"), i.guard = named(advance());
    context = i.name = advance();
    if (accept(":")) {
      if (!labels.emplace(i.name, kernel->code.size()).second) throw Unknown("a repeated label");
      return;
    }
    for (size_t start = 0, end = 0; end != i.name.npos; start = end + 1) {
      std::string word = i.name.substr(start, (end = i.name.find('.', start)) - start);
      if (!start) s.opcode = word;
      else if (Type type; type_named(word, type)) s.types.push_back(type);
      else s.modifiers.push_back(word);
    }
    if (s.opcode == "bra") branches[kernel->code.size()] = advance();
    else operands(s, i);
    if (!s.types.empty()) i.type = s.types[0], i.source = s.types.back();
    i.results = s.widths.empty() || i.name.starts_with("st") ? 0 : s.widths[0];
    decode(s, i);
    kernel->code.push_back(i);
  }
};
