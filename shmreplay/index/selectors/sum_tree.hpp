#pragma once

#include "common/random.hpp"
#include "storage/memory.hpp"

namespace shmreplay {

// The weights of a Prioritized selector, by slot, with a cache line of eight children to a node.
// A parent is always recomputed from its children, so rounding errors never add up; and only when a
// draw needs it, so a run of inserts shares the work. Needs the table's lock.
class SumTree {
 public:
  // No sum of 2^31 such weights overflows.
  static constexpr double kHeaviest = 1e290;

  SumTree(const Levels<double>& levels, StaleGroups& stale, const u64& slots_used, double exponent)
      : levels_(levels), stale_(stale), slots_used_(slots_used), exponent_(exponent) {}

  bool exists() const { return levels_.count != 0; }

  // Of a priority that is not negative. Needs no lock.
  double weigh(double priority) const;
  void weigh(const double* priorities, size_t count, double* weights) const;

  void prefetch(u32 slot) const { fetch_ahead(levels_.level[0] + slot); }

  void set_weight(u32 slot, double weight) {
    levels_.level[0][slot] = weight;
    const u32 group = slot / 8;
    if (stale_.count && stale_.groups[stale_.count - 1] == group) return;
    stale_.groups[stale_.count++] = group;
    if (stale_.count == StaleGroups::kCapacity) refresh();
  }

  // Items tend to arrive with the same priority.
  void set_priority(u32 slot, double priority) {
    if (priority != last_priority_) {
      last_weight_ = weigh(priority);
      last_priority_ = priority;
    }
    set_weight(slot, last_weight_);
  }

  double total();
  // Draws up to kChunk slots, each of a weight above 0. total() must be above 0.
  void draw(Random& random, size_t count, u32* slots, double* probabilities);

  void rebuild(const Item* items);
  bool audit(const Item* items);

 private:
  void refresh();

  const Levels<double> levels_;
  StaleGroups& stale_;
  const u64& slots_used_;
  const double exponent_;
  double last_priority_ = 0, last_weight_ = 0;
};

}  // namespace shmreplay
