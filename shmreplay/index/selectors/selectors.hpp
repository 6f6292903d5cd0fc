#pragma once

#include "index/selectors/highest_priority.hpp"
#include "index/selectors/sum_tree.hpp"
#include "index/selectors/tournament.hpp"

namespace shmreplay {

enum Role : u32 { kSampler, kRemover };

// What the sampler and the remover choose from. All of it is derived from the live items.
// Needs the table's lock, but for check_priorities().
class Selectors {
 public:
  explicit Selectors(Memory& memory);

  // Throws unless both selectors can take each of them.
  void check_priorities(const double* priorities, size_t count) const;
  double default_priority();
  // The sum of a Prioritized sampler's weights; 0 under any other sampler.
  double total_weight() { return trees_[kSampler].exists() ? trees_[kSampler].total() : 0; }

  // Each is called after the items' own fields have changed.
  void add(Slots slots);
  void remove(Slots slots);
  // Sets the priorities of up to kChunk live items, in order.
  void update(const u32* slots, const double* priorities, size_t count);

  // The table must not be empty.
  u32 choose(Role role, Random& random, double& probability);
  // Up to kChunk choices of the sampler, for a table that sampling does not change.
  void choose_many(Random& random, size_t count, u32* slots, double* probabilities);

  // For WithoutReplacement. Marks alternate, so a new epoch touches no item.
  static u8 mark_of(u64 epoch) { return static_cast<u8>(1 + epoch % 2); }
  u8 epoch_mark() const { return mark_of(memory_.header.counters.epoch); }
  void move_to_drawn(u32 slot);
  // In a transaction.
  void end_epoch_if_done();

  void rebuild();
  // Returns a fault or "".
  std::string audit();

 private:
  const SelectorConfig& config(Role role) const {
    return role == kSampler ? memory_.config.sampler : memory_.config.remover;
  }
  void place_member(u32 slot, u32 place);
  void add_members(Slots slots);
  void remove_members(Slots slots);
  void replay(Slots slots);
  void choose_uniformly(Random& random, size_t count, u32* slots) const;

  Memory& memory_;
  Derived& derived_;
  SumTree trees_[2];
  Tournament tournaments_[2];
  HighestPriority highest_;
};

}  // namespace shmreplay
