// What a launch executes: the raw counts behind `inspect --show cost`.
#pragma once
#include "memory.h"

class Profile {
 public:
  explicit Profile(const Kernel &kernel) : kernel(kernel), executed(kernel.code.size()) {}

  // Call after each instruction of a warp, with the lanes that its guard let through.
  void count(const Instruction &i, Warp &warp, Mask mask) {
    executed[&i - kernel.code.data()]++;
    follow(i, warp, mask, request(GLOBAL, SECTOR));
    request(SHARED, BANK_BYTES);
    pending.clear();
  }

  void block_ended() {
    int longest = 0;
    for (auto &[warp, state] : waits) longest = std::max(longest, state.seen);
    total_waits += longest, blocks++;
    waits.clear();
  }

  // Sums over the blocks that ran, as the members of a JSON object.
  std::string json() const {
    std::string text = "\"executed\": [";
    std::vector<bool> is_product(kernel.registers);
    for (const Instruction &i : kernel.code) {
      // Each product is folded into one addition at most.
      auto takes_product = [&](int k) { return is_product[i.at[k]] && !(is_product[i.at[k]] = false); };
      bool folds = i.name == "add.s64" && (takes_product(1) || takes_product(2));
      if (i.name.starts_with("mul.wide")) is_product[i.at[0]] = true;
      u64 times = executed[&i - kernel.code.data()];
      int target = i.flow == BRANCH ? kernel.code[i.target].rank : -1;
      if (!times) continue;
      text += (text.back() == '[' ? "[\"" : ", [\"") + (folds ? "add_to_product" : i.name) + "\"";
      for (i64 number : std::array<i64, 5>{i.count, i.line, i.rank, target, i64(times)})
        text += ", " + std::to_string(number);
      text += "]";
    }
    text += "]";
    for (auto [name, value] : {std::pair{"sampled", blocks}, {"bytes", bytes}, {"sectors", sectors},
                               {"shared_passes", shared_passes}, {"waits", total_waits}})
      text += ", \"" + std::string(name) + "\": " + std::to_string(value);
    return text;
  }

  std::vector<Access> pending;

 private:
  enum { SECTOR = 32, BANKS = 32, BANK_BYTES = 4 };

  // Time, in round trips to global memory.
  struct Waits {
    std::vector<int> ready;  // When each register has its value.
    int seen = 0;            // The latest value that an instruction has used.
    int floor = 0;           // No load starts before this.
    std::vector<int> groups = {0};  // When each group of asynchronous copies lands.
  };

  const Kernel &kernel;
  std::vector<u64> executed;
  std::map<const Warp *, Waits> waits;
  u64 blocks = 0, bytes = 0, sectors = 0, shared_passes = 0, total_waits = 0;

  // Counts the instruction's accesses to one space as one request. Says whether it read there.
  bool request(Space space, u64 unit) {
    if (pending.empty()) return false;
    std::sort(pending.begin(), pending.end(), [](auto &a, auto &b) { return a.address < b.address; });
    u64 end = 0, in_bank[BANKS] = {};
    bool reads = false;
    for (const Access &access : pending) {
      if (access.space != space) continue;
      u64 first = std::max(access.address, end), last = access.address + access.size;
      reads |= !access.writes;
      if (last <= first) continue;
      for (u64 k = std::max(first / unit, (end + unit - 1) / unit); k * unit < last; k++)
        space == GLOBAL ? sectors++ : in_bank[k % BANKS]++;
      bytes += space == GLOBAL ? last - first : 0;
      end = last;
    }
    shared_passes += *std::max_element(in_bank, in_bank + BANKS);
    return reads;
  }

  // ptxas starts a load as soon as its address is known, but not above a branch or a barrier, nor
  // above a store unless the data is read-only.
  void follow(const Instruction &i, Warp &warp, Mask mask, bool reads) {
    Waits &state = waits[&warp];
    state.ready.resize(kernel.registers);
    int inputs = i.guard < 0 ? 0 : state.ready[i.guard];
    for (int k = i.results; k < i.count; k++) inputs = std::max(inputs, state.ready[i.at[k]]);
    if (!i.name.starts_with("mov")) state.seen = std::max(state.seen, inputs);
    int done = reads ? std::max(inputs, state.floor) + 1 : inputs;
    for (int k = 0; k < i.results && mask; k++) state.ready[i.at[k]] = done;
    if (i.run == start_copy) state.groups.back() = std::max(state.groups.back(), done);
    if (i.run == commit_copies) state.groups.push_back(state.groups.back());
    if (i.run == wait_for_copies) {
      int left = i.count ? 1 + warp.operand(i, 0)[0] : 0, last = state.groups.size() - 1 - left;
      if (last >= 0) state.seen = std::max(state.seen, state.groups[last]);
    }
    bool stores = std::any_of(pending.begin(), pending.end(), [](auto &a) { return a.space == GLOBAL && a.writes; });
    if (i.flow == BRANCH || i.flow == BARRIER || stores) state.floor = state.seen;
  }
};
