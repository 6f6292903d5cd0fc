#include "index/sum_tree.hpp"

#include <algorithm>
#include <cmath>

namespace shmreplay {
namespace {

double sum_of_group(const double* child) {
  return ((child[0] + child[4]) + (child[2] + child[6])) +
         ((child[1] + child[5]) + (child[3] + child[7]));
}

// The child whose share of the group holds the target, which becomes relative to that child.
u32 choose_child(const double* child, double& target) {
  double before[9] = {0};
  u32 chosen = 0;
  for (u32 i = 0; i < 8; ++i) {
    before[i + 1] = before[i] + child[i];
    chosen += before[i + 1] <= target;
  }
  // Rounding can carry the target past the group's end; it then belongs to the last with a weight.
  if (chosen == 8) {
    do --chosen;
    while (chosen > 0 && child[chosen] == 0);
  }
  target -= before[chosen];
  return chosen;
}

}  // namespace

double SumTree::weigh(double priority) const {
  if (priority == 0) return 0;
  return exponent_ == 1 ? priority : std::pow(priority, exponent_);
}

void SumTree::weigh(const double* priorities, size_t count, double* weights) const {
  for (size_t i = 0; i < count; ++i) weights[i] = weigh(priorities[i]);
}

void SumTree::refresh() {
  u32* const groups = stale_.groups;
  u32 count = stale_.count;
  for (u32 level = 0; count && level + 1 < levels_.count; ++level) {
    // Near the top there are fewer groups than stale entries.
    if (const u32 all = static_cast<u32>(slots_used_ >> 3 * (level + 1)) + 1; all < count) {
      for (count = 0; count < all; ++count) groups[count] = count;
    }
    const double* const children = levels_.level[level];
    double* const parents = levels_.level[level + 1];
    u32 kept = 0, previous = ~u32{0};
    for (u32 i = 0; i < count; ++i) {
      const u32 group = groups[i];
      parents[group] = sum_of_group(children + u64{8} * group);
      groups[kept] = group / 8;
      kept += group / 8 != previous;
      previous = group / 8;
    }
    count = kept;
    crash_point();
  }
  stale_.count = 0;
}

double SumTree::total() {
  refresh();
  return sum_of_group(levels_.level[levels_.count - 1]);
}

void SumTree::draw(Random& random, size_t count, u32* slots, double* probabilities) {
  const double sum = total();
  double targets[kChunk];
  for (size_t i = 0; i < count; ++i) {
    slots[i] = 0;
    targets[i] = random.fraction() * sum;
  }
  u32 level = 0;  // the lowest that is a single group
  while (slots_used_ >> 3 * (level + 1)) ++level;
  // The whole batch descends together, so that its cache misses overlap.
  for (++level; level-- > 0;) {
    const double* const nodes = levels_.level[level];
    const double* const below = levels_.level[level ? level - 1 : 0];
    for (size_t i = 0; i < count; ++i) {
      slots[i] = 8 * slots[i] + choose_child(nodes + u64{8} * slots[i], targets[i]);
      if (level) __builtin_prefetch(below + u64{8} * slots[i]);
    }
  }
  for (size_t i = 0; i < count; ++i) probabilities[i] = levels_.level[0][slots[i]] / sum;
}

void SumTree::rebuild(const Item* items) {
  stale_.count = 0;
  double priorities[kChunk];
  for (u64 first = 0; first <= slots_used_; first += kChunk) {
    const u64 count = std::min<u64>(kChunk, slots_used_ + 1 - first);
    for (u64 i = 0; i < count; ++i) {
      priorities[i] = items[first + i].state == State::live ? items[first + i].priority : 0;
    }
    weigh(priorities, count, levels_.level[0] + first);
  }
  for (u32 level = 0; level + 1 < levels_.count; ++level) {
    for (u64 group = 0; group <= slots_used_ >> 3 * (level + 1); ++group) {
      levels_.level[level + 1][group] = sum_of_group(levels_.level[level] + 8 * group);
    }
  }
}

bool SumTree::audit(const Item* items) {
  refresh();
  for (u64 slot = 0; slot <= slots_used_; ++slot) {
    const double weight = items[slot].state == State::live ? weigh(items[slot].priority) : 0;
    if (!(std::abs(levels_.level[0][slot] - weight) <= 1e-12 * weight)) return false;
  }
  for (u32 level = 0; level + 1 < levels_.count; ++level) {
    for (u64 group = 0; group <= slots_used_ >> 3 * (level + 1); ++group) {
      if (levels_.level[level + 1][group] != sum_of_group(levels_.level[level] + 8 * group))
        return false;
    }
  }
  return true;
}

}  // namespace shmreplay
