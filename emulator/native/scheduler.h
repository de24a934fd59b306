// Runs a launch: one block at a time, and in it each warp up to the next barrier.
//
// A GPU promises no order among threads. So a kernel's launches alternate between two opposite
// orders, and a result that depends on either is wrong in one.
#pragma once
#include "profile.h"

class Scheduler {
 public:
  Scheduler(const Kernel &kernel, std::vector<Warp> &warps, bool backwards, Profile *profile)
      : kernel(kernel), warps(warps), backwards(backwards), profile(profile),
        steps_apart(profile ? 0 : STEPS_APART) {}

  void run_block(Block &block, u32 number, u32 blocks, u32 threads) {
    int count = (threads + WARP - 1) / WARP;
    std::fill(block.shared.begin(), block.shared.end(), POISON);
    while (int(warps.size()) < count) add_warp();
    for (int w = 0; w < count; w++) {
      Warp &warp = warps[w];
      warp.block = &block, warp.live = low_bits(std::min<u32>(threads - w * WARP, WARP));
      warp.early = block.starts_early ? warp.live : 0;
      warp.registers[BLOCK].fill(number), warp.registers[BLOCKS].fill(blocks);
      warp.registers[THREADS].fill(threads);
      std::fill(warp.local.begin(), warp.local.end(), POISON);
      for (int l = 0; l < WARP; l++) warp.copies[l].clear(), warp.groups[l] = 0;
      resume(warp, {0, warp.live});
    }
    do
      for (int w = 0; w < count; w++) run_warp(warps[backwards ? count - 1 - w : w]);
    while (pass_barrier(count, threads));
    if (profile) profile->block_ended();
  }

 private:
  // Lanes in step would hide a race within a warp, and lanes that run one by one are 32 times
  // slower. So a launch runs them one by one for this many instructions: all of a small case.
  static constexpr i64 STEPS_APART = 500'000;

  const Kernel &kernel;
  std::vector<Warp> &warps;
  bool backwards;
  Profile *profile;
  i64 steps_apart;

  void add_warp() {
    Warp &warp = warps.emplace_back();
    warp.registers.resize(kernel.registers);
    warp.local.resize(WARP * kernel.local_bytes);
    for (Register &each : warp.registers) each.fill(~u64(0));
    for (auto [value, place] : kernel.constants) warp.registers[place].fill(value);
    for (int l = 0; l < WARP; l++)
      warp.registers[LANE][l] = l, warp.registers[THREAD][l] = (warps.size() - 1) * WARP + l;
  }

  void resume(Warp &warp, Path path) {
    if (steps_apart <= 0) return warp.ready.push_back(path);
    for (int k = 0; k < WARP; k++)
      if (Mask lane = path.lanes & 1u << (backwards ? k : WARP - 1 - k))
        warp.ready.push_back({path.next, lane});
  }

  // Says whether any thread is left.
  bool pass_barrier(int count, u32 threads) {
    u32 arrived = 0;
    for (int w = 0; w < count; w++)
      for (Path path : std::exchange(warps[w].waiting, {})) {
        running = &kernel.code[path.next];
        if (running->flow != BARRIER) fail("Only some lanes of a warp reached an instruction for all");
        if (path.lanes != warps[w].live) fail("Only some threads of a warp reached a barrier");
        arrived += std::popcount(path.lanes);
        resume(warps[w], {path.next + 1, path.lanes});
      }
    if (arrived && arrived < threads) fail("Only some threads of a block reached a barrier");
    return arrived;
  }

  void run_warp(Warp &warp) {
    while (!warp.ready.empty() || release_collectives(warp)) {
      Path path = warp.ready.back();
      int horizon = INT32_MAX;
      if (steps_apart > 0) {
        warp.ready.pop_back();
      } else {
        // The lanes that are furthest behind go first, and so catch the others up at a join.
        for (Path other : warp.ready)
          if (rank(other) < rank(path)) path = other;
        std::erase_if(warp.ready, [&](Path other) {
          if (other.next == path.next) path.lanes |= other.lanes;
          else horizon = std::min(horizon, rank(other));
          return other.next == path.next;
        });
      }
      run_path(warp, path, horizon);
    }
  }

  int rank(Path path) const { return kernel.code[path.next].rank; }

  void execute(const Instruction &i, Warp &warp, Mask mask) {
    running = &i;
    if (i.rounding != FE_TONEAREST) fesetround(i.rounding);
    if (mask) i.run(i, warp, mask);
    if (i.rounding != FE_TONEAREST) fesetround(FE_TONEAREST);
    if (profile) profile->count(i, warp, mask);
  }

  void run_path(Warp &warp, Path path, int horizon) {
    for (; rank(path) < horizon; path.next++, steps_apart--) {
      const Instruction &i = kernel.code[path.next];
      Mask mask = i.guard < 0 ? path.lanes : 0;
      if (i.guard >= 0)
        EACH_LANE(l, path.lanes) mask |= ((warp.registers[i.guard][l] ^ i.guard_negated) & 1) << l;
      if (!mask || i.flow < COLLECTIVE) execute(i, warp, mask);
      if (!mask || i.flow == NEXT) continue;
      if (mask != path.lanes) warp.ready.push_back({path.next + 1, path.lanes & ~mask});
      if (i.flow == BRANCH) warp.ready.push_back({i.target, mask});
      else if (i.flow == EXIT) warp.live &= ~mask;
      else wait(warp, {path.next, mask});
      return;
    }
    warp.ready.push_back(path);
  }

  void wait(Warp &warp, Path path) {
    auto same = std::find_if(warp.waiting.begin(), warp.waiting.end(),
                             [&](Path other) { return other.next == path.next; });
    if (same == warp.waiting.end()) warp.waiting.push_back(path);
    else same->lanes |= path.lanes;
    if (steps_apart <= 0) release_collectives(warp);
  }

  // Runs each waiting instruction whose lanes have all arrived. Says whether there was one.
  bool release_collectives(Warp &warp) {
    bool released = false;
    for (Path &path : warp.waiting) {
      const Instruction &i = kernel.code[path.next];
      if (i.flow == BARRIER || (i.flow == GATHER && !warp.ready.empty())) continue;
      for (Mask rest = path.lanes; rest;) {
        int lane = std::countr_zero(rest);
        Mask members = i.flow == GATHER ? rest : ALL_LANES;
        if (i.flow == COLLECTIVE) members = warp.operand(i, i.count - 1)[lane] & warp.live;
        if (!(members >> lane & 1)) running = &i, fail("A lane is missing from its own member mask");
        rest &= ~members;
        if (members & ~path.lanes) continue;
        execute(i, warp, members);
        path.lanes &= ~members, released = true;
        resume(warp, {path.next + 1, members});
      }
    }
    std::erase_if(warp.waiting, [](Path path) { return !path.lanes; });
    return released;
  }
};
