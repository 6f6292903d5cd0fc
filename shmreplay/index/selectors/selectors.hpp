#pragma once

#include "index/selectors/highest_priority.hpp"
#include "index/selectors/sum_tree.hpp"
#include "index/selectors/tournament.hpp"

namespace shmreplay {

enum Role : u32 { kSampler, kRemover };

// The priorities of new items: one each, one for all, or none, for the highest in the table.
struct Priorities {
  const double* values = nullptr;
  size_t stride = 0;

  Priorities from(size_t first) const {
    return {values ? values + first * stride : nullptr, stride};
  }
};

// Priorities, and their weights under the sampler and the remover, if those are Prioritized.
struct WeighedPriorities {
  const double* priorities = nullptr;
  std::vector<double> weights[2];
};

// Throws unless a table whose Prioritized selectors have these exponents can take each of them.
void check_priorities(const double* priorities, size_t count, const std::vector<double>& exponents);

// What the sampler and the remover choose from. All of it is derived from the live items, and
// leaves out the claimed ones. Needs the table's lock, but for check_priorities().
class Selectors {
 public:
  Selectors(Memory& memory, const EntrySet& live, const Unclaimed& unclaimed);

  // Throws unless both selectors can take each of them.
  void check_priorities(const double* priorities, size_t count) const {
    shmreplay::check_priorities(priorities, count, exponents_);
  }
  double default_priority() {
    const double highest = live_.size() ? highest_.find() : 0;
    return highest > 0 ? highest : 1.0;
  }
  // The sum of a Prioritized sampler's weights; 0 under any other sampler.
  double total_weight() { return trees_[kSampler].exists() ? trees_[kSampler].total() : 0; }

  // Each is called after the live or the claimed set, and the items' own fields, have changed.
  void add(Span slots, Priorities priorities);
  void remove(Span slots);
  // For an item that is no longer claimed. It keeps its rank among equals.
  void put_back(u32 slot);
  // Sets the priorities of up to kGroup live items, in order.
  void update(const u32* slots, const double* priorities, size_t count);

  // The table must have an unclaimed item.
  [[gnu::noinline]] u32 choose(Role role, Random& random, double& probability);
  // Up to kGroup choices of the sampler, for a table that sampling does not change.
  void choose_many(Random& random, size_t count, u32* slots, double* probabilities);

  // For WithoutReplacement. Marks alternate, so a new epoch touches no item.
  static u8 mark_of(u64 epoch) { return static_cast<u8>(1 + epoch % 2); }
  u8 epoch_mark() const { return mark_of(memory_.header.counters.epoch); }
  void move_to_drawn(u32 slot);
  // In a transaction.
  void end_epoch_if_done() {
    if (derived_.undrawn || !derived_.members) return;
    ++memory_.header.counters.epoch;
    derived_.undrawn = derived_.members;
  }

  // Each starts afresh from the live items, none of them claimed. The second is quicker under the
  // lock, being given their priorities, in the order of these spans, which weigh() has prepared
  // without it.
  void rebuild();
  void rebuild(const std::vector<Span>& live_slots, const WeighedPriorities& weighed);
  WeighedPriorities weigh(const double* priorities, size_t count) const;
  // Returns a fault or "".
  std::string audit();

 private:
  const SelectorConfig& config(Role role) const {
    return role == kSampler ? memory_.config.sampler : memory_.config.remover;
  }
  void begin_rebuild();
  void rebuild_span(Span slots, const WeighedPriorities& weighed, size_t first);
  void finish_rebuild();
  void place_member(u32 slot, u32 place);
  void add_members(Span slots);
  void remove_members(Span slots);
  [[gnu::noinline]] void replay(Span slots);
  [[gnu::noinline]] u32 choose_among_unclaimed(Random& random) const;
  void choose_uniformly(Random& random, size_t count, u32* slots) const;

  Memory& memory_;
  const EntrySet& live_;
  const Unclaimed& unclaimed_;
  Derived& derived_;
  SumTree trees_[2];
  Tournament tournaments_[2];
  HighestPriority highest_;
  std::vector<double> exponents_;
};

}  // namespace shmreplay
