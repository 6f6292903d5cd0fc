#include "index/selectors/sum_tree.hpp"

#include <algorithm>

namespace shmreplay {

namespace {

// Four draws, or four groups, side by side.
constexpr size_t kLanes = 4;
using Lanes = double __attribute__((vector_size(8 * kLanes)));
using LaneBits = i64 __attribute__((vector_size(8 * kLanes)));

// Reads a group for each lane, so that child[n] has child n of all.
template <class GroupOf>
[[gnu::always_inline]] inline void read_groups(const double* level, GroupOf group_of,
                                               Lanes (&child)[8]) {
  using Two = double __attribute__((vector_size(16), may_alias));
  const Two* const groups[] = {reinterpret_cast<const Two*>(level + 8 * group_of(0)),
                               reinterpret_cast<const Two*>(level + 8 * group_of(1)),
                               reinterpret_cast<const Two*>(level + 8 * group_of(2)),
                               reinterpret_cast<const Two*>(level + 8 * group_of(3))};
#pragma GCC unroll 4
  for (int pair = 0; pair < 4; ++pair) {
    const Two a = groups[0][pair], b = groups[1][pair], c = groups[2][pair], d = groups[3][pair];
#if defined(__clang__) || __GNUC__ >= 12
    const Lanes even = __builtin_shufflevector(a, c, 0, 1, 2, 3);
    const Lanes odd = __builtin_shufflevector(b, d, 0, 1, 2, 3);
    child[2 * pair] = __builtin_shufflevector(even, odd, 0, 4, 2, 6);
    child[2 * pair + 1] = __builtin_shufflevector(even, odd, 1, 5, 3, 7);
#else
    for (int n = 0; n < 2; ++n) child[2 * pair + n] = Lanes{a[n], b[n], c[n], d[n]};
#endif
  }
}

[[gnu::always_inline]] inline double sum_of_group(const double* child) {
  return ((child[0] + child[4]) + (child[2] + child[6])) +
         ((child[1] + child[5]) + (child[3] + child[7]));
}

SHMREPLAY_VECTORISED_ARITHMETIC void add_up_groups(const double* __restrict children, u64 first,
                                                   u64 end, double* __restrict parents) {
  for (u64 group = first; group < end; ++group) parents[group] = sum_of_group(children + 8 * group);
}

// The same for scattered groups, whose numbers then become those of their parents' groups.
SHMREPLAY_VECTORISED_ARITHMETIC void add_up_listed(const double* __restrict children, u32* groups,
                                                   u32 count, double* __restrict parents) {
  for (u32 i = 0; i < count; ++i) {
    parents[groups[i]] = sum_of_group(children + u64{8} * groups[i]);
    groups[i] /= 8;
  }
}

// Arrays, up to a null one, of which a draw that reaches node n is going to read cache line n.
using Upcoming = std::array<const void*, 3>;

// Takes each node to the child whose share of the group holds the target, which becomes relative to
// it. It halves a group three times, with no branch.
SHMREPLAY_VECTORISED_ARITHMETIC void descend(const double* level, i64 last, size_t count,
                                             i64* nodes, double* targets, const Upcoming upcoming) {
  for (size_t i = 0; i < count; i += kLanes) {
    Lanes child[8], target;
    LaneBits node;
    read_groups(level, [&](size_t lane) { return nodes[i + lane]; }, child);
    std::memcpy(&target, targets + i, sizeof target);
    std::memcpy(&node, nodes + i, sizeof node);
    const auto pass_over = [&](const Lanes& share, int width) __attribute__((always_inline)) {
      const LaneBits beyond = target >= share;
      target -= reinterpret_cast<Lanes>(reinterpret_cast<LaneBits>(share) & beyond);
      node += node - beyond;
      for (int n = 0; n + 1 < width; ++n) child[n] = beyond ? child[n + width] : child[n];
    };
    pass_over((child[0] + child[1]) + (child[2] + child[3]), 4);
    pass_over(child[0] + child[1], 2);
    pass_over(child[0], 1);
    node = node > last ? LaneBits{} + last : node;
    std::memcpy(targets + i, &target, sizeof target);
    std::memcpy(nodes + i, &node, sizeof node);
#pragma GCC unroll 3
    for (const void* const array : upcoming) {
      if (!array) break;
      for (size_t lane = 0; lane < kLanes; ++lane)
        fetch_ahead(static_cast<const char*>(array) + 64 * nodes[i + lane]);
    }
  }
}

}  // namespace

// Overwrites the list.
void SumTree::add_up_above(u32* groups, u32 count) {
  for (u32 level = 0; count && level + 1 < levels_.count; ++level) {
    // Near the top, there are fewer groups than the list has entries.
    if (const u64 all = (rows_used_ >> 3 * (level + 1)) + 1; all < count) {
      add_up_groups(levels_.level[level], 0, all, levels_.level[level + 1]);
    } else {
      add_up_listed(levels_.level[level], groups, count, levels_.level[level + 1]);
      // Rows that came or went together have their parents in common.
      if (count > 2 && (groups[0] == groups[1] || groups[1] == groups[2] || groups[0] == groups[2]))
        count = static_cast<u32>(std::unique(groups, groups + count) - groups);
    }
    crash_point();
  }
}

void SumTree::refresh() {
  add_up_above(stale_.groups, stale_.count);
  stale_.count = 0;
}

void SumTree::note_each(const u32* rows, size_t count) {
  constexpr size_t kMany = 16;
  if (count < kMany) {
    for (size_t i = 0; i < count; ++i) mark_stale(rows[i] / 8);
    return;
  }
  // At once, while the leaves are in this processor's cache and not the next's.
  u32 groups[kGroup];
  for (size_t i = 0; i < count; ++i) groups[i] = rows[i] / 8;
  add_up_above(groups, static_cast<u32>(count));
}

double SumTree::total() {
  if (stale_.count) refresh();
  return sum_of_group(levels_.level[levels_.count - 1]);
}

void SumTree::find(const double* fractions, size_t count, u32* rows, double* probabilities) {
  const double sum = total();
  const size_t padded = round_up(count, kLanes);
  alignas(64) double targets[kGroup];
  alignas(64) i64 nodes[kGroup];
  for (size_t i = 0; i < count; ++i) targets[i] = fractions[i] * sum;
  std::fill(targets + count, targets + padded, 0.0);
  std::fill_n(nodes, padded, 0);
  u32 level = 0;  // the lowest that is a single group
  while (rows_used_ >> 3 * (level + 1)) ++level;
  // The whole batch descends together, so that its cache misses overlap.
  for (++level; level-- > 0;) {
    static_assert(sizeof(Item) == sizeof(double), "a group's items must fill a line");
    Upcoming upcoming{};
    if (level == 1)
      upcoming = {weights(), memory_.items,
                  memory_.has(kPriorityColumn) ? memory_.priorities : nullptr};
    if (level == 2 || level == 3) upcoming = {levels_.level[level - 1]};
    descend(levels_.level[level], static_cast<i64>(rows_used_ >> 3 * level), padded, nodes, targets,
            upcoming);
  }
  for (size_t i = 0; i < count; ++i) {
    rows[i] = static_cast<u32>(nodes[i]);
    probabilities[i] = weights()[nodes[i]];
  }
  for (size_t i = 0; i < count; ++i) probabilities[i] /= sum;
}

// Groups are added up as they become whole, while their weights are in the cache.
void SumTree::restore(Span rows) {
  constexpr u32 kClearedAtOnce = 4096;
  while (restored_ < rows.end()) {
    u32 end = rows.end();
    if (restored_ < rows.first) {
      end = restored_ + std::min(kClearedAtOnce, rows.first - restored_);
      std::fill(weights() + restored_, weights() + end, 0.0);
    }
    if (levels_.count > 1) add_up_groups(weights(), restored_ / 8, end / 8, levels_.level[1]);
    restored_ = end;
  }
}

void SumTree::finish_restoring() {
  restore({static_cast<u32>(rows_used_ + 1), 0});
  for (u32 level = 0; level + 1 < levels_.count; ++level) {
    const u64 last = rows_used_ >> 3 * (level + 1);
    add_up_groups(levels_.level[level], level ? 0 : last, last + 1, levels_.level[level + 1]);
  }
}

bool SumTree::audit_sums() {
  refresh();
  for (u32 level = 0; level + 1 < levels_.count; ++level) {
    for (u64 group = 0; group <= rows_used_ >> 3 * (level + 1); ++group) {
      if (levels_.level[level + 1][group] != sum_of_group(levels_.level[level] + 8 * group))
        return false;
    }
  }
  return true;
}

}  // namespace shmreplay
