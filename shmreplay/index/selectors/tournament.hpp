#pragma once

#include <algorithm>
#include <limits>

#include "index/selectors/unclaimed.hpp"

namespace shmreplay {

// A MinHeap or MaxHeap, kept as a knockout of eight to a round, so that no item ever moves.
// Ties go to the item least recently inserted or updated. Needs the table's lock.
class Tournament {
 public:
  Tournament(const Levels<HeapNode>& levels, const Arrays& arrays, const Unclaimed& unclaimed,
             bool highest_wins)
      : levels_(levels),
        unclaimed_(unclaimed),
        items_(arrays.items),
        stamps_(arrays.stamps),
        sign_(highest_wins ? -1 : 1) {}

  bool exists() const { return levels_.count != 0; }
  u32 winner() const { return best_of(levels_.level[levels_.count - 1]).slot; }

  // After the slot has come or gone, or its priority or stamp has changed.
  void replay(u32 slot) {
    u32 node = slot / 8;
    for (u32 level = 0; level < levels_.count; ++level, node /= 8) {
      const HeapNode winner = play(level, node);
      HeapNode& stored = levels_.level[level][node];
      if (winner.slot == stored.slot && winner.slot != slot) return;
      stored = winner;
    }
  }

  void rebuild(u64 slots_used) {
    for (u32 level = 0; level < levels_.count; ++level) {
      for (u32 node = 0; node <= slots_used >> 3 * (level + 1); ++node) {
        levels_.level[level][node] = play(level, node);
      }
    }
  }

  bool audit(u64 slots_used) const {
    for (u32 level = 0; level < levels_.count; ++level) {
      for (u32 node = 0; node <= slots_used >> 3 * (level + 1); ++node) {
        const HeapNode right = play(level, node), stored = levels_.level[level][node];
        if (beats(right, stored) || beats(stored, right) || right.slot != stored.slot) return false;
      }
    }
    return true;
  }

 private:
  static constexpr double kAbsent = std::numeric_limits<double>::infinity();

  static bool beats(const HeapNode& one, const HeapNode& other) {
    if (!one.slot || !other.slot) return one.slot != 0;
    return one.score < other.score || (one.score == other.score && one.stamp < other.stamp);
  }

  static HeapNode best_of(const HeapNode* group) {
    HeapNode best = group[0];
    for (u32 i = 1; i < 8; ++i) {
      if (beats(group[i], best)) best = group[i];
    }
    return best;
  }

  HeapNode play(u32 level, u32 node) const {
    if (level) return best_of(levels_.level[level - 1] + u64{8} * node);
    // The best score first, which takes no branch on a priority; then the oldest that has it.
    const u32 first = 8 * node;
    const u64 present = unclaimed_.word(first / 64) >> first % 64;
    double scores[8], best_score = kAbsent;
    for (u32 i = 0; i < 8; ++i) {
      scores[i] = present >> i & 1 ? sign_ * items_[first + i].priority : kAbsent;
      best_score = std::min(best_score, scores[i]);
    }
    if (best_score == kAbsent) return {};
    u32 tied = 0;
    for (u32 i = 0; i < 8; ++i) tied |= u32{scores[i] == best_score} << i;
    u32 best = first + static_cast<u32>(__builtin_ctz(tied));
    for (tied &= tied - 1; tied; tied &= tied - 1) {
      const u32 slot = first + static_cast<u32>(__builtin_ctz(tied));
      if (stamps_[slot] < stamps_[best]) best = slot;
    }
    return {best_score, stamps_[best], best};
  }

  const Levels<HeapNode> levels_;
  const Unclaimed& unclaimed_;
  const Item* const items_;
  const u64* const stamps_;
  const double sign_;
};

}  // namespace shmreplay
