#pragma once

#include "storage/entry_set.hpp"
#include "storage/memory.hpp"

namespace shmreplay {

// The live items that nobody has claimed, which are those that a selector may choose. Needs the
// table's lock.
class Unclaimed {
 public:
  Unclaimed(Memory& memory, const EntrySet& live, const EntrySet& claimed)
      : live_(live), claimed_(claimed), order_(memory.order), known_(memory.header.claimed_runs) {}

  bool is_all() const { return claimed_.size() == 0; }
  u32 size() const { return live_.size() - claimed_.size(); }
  bool contains(u32 slot) const { return word(slot / 64) >> slot % 64 & 1; }
  // Bit n stands for slot 64 * number + n.
  u64 word(u64 number) const {
    return is_all() ? live_.words()[number] : live_.words()[number] & ~claimed_.words()[number];
  }
  // The one that has `rank` others in lower slots.
  u32 nth(u32 rank) const { return live_.nth(rank, is_all() ? nullptr : &claimed_); }

  // The nearest one to that live slot, itself included, in the order of insertion; or 0.
  u32 this_or_newer(u32 slot) const { return is_all() ? slot : pass_claimed(slot, kToNewer); }
  u32 this_or_older(u32 slot) const { return is_all() ? slot : pass_claimed(slot, kToOlder); }

  // For claimed items that are neighbours in the order, and still have their links.
  void note_removal(Span group) const {
    const auto is_in_group = [&](u32 slot) { return slot - group.first < group.count; };
    for (ClaimedRun& run : known_) {
      if (is_in_group(run.oldest) && is_in_group(run.newest)) run = {};
      if (is_in_group(run.oldest)) run.oldest = order_[group.last()].newer;
      if (is_in_group(run.newest)) run.newest = order_[group.first].older;
    }
  }
  // After an item has stopped being claimed in any other way.
  void forget_runs() const { known_[kToNewer] = known_[kToOlder] = {}; }

  bool audit() const {
    for (const ClaimedRun& run : known_) {
      for (u32 slot = run.oldest; run.oldest; slot = order_[slot].newer) {
        if (!claimed_.contains(slot)) return false;
        if (slot == run.newest) break;
      }
    }
    return true;
  }

 private:
  enum Direction { kToNewer, kToOlder };
  static constexpr u32 kLongWalk = 16;

  // Claimed items keep their places in the order. A long run of them is remembered, so that the
  // next search jumps over it.
  [[gnu::noinline]] u32 pass_claimed(u32 first, Direction direction) const {
    const bool to_newer = direction == kToNewer;
    ClaimedRun& known = known_[direction];
    const u32 jump_from = to_newer ? known.oldest : known.newest;
    const u32 jump_to = to_newer ? known.newest : known.oldest;
    u32 slot = first, last = 0, steps = 0;
    for (; claimed_.contains(slot); ++steps) {
      last = slot == jump_from ? jump_to : slot;
      slot = to_newer ? order_[last].newer : order_[last].older;
    }
    if (steps >= kLongWalk) known = to_newer ? ClaimedRun{first, last} : ClaimedRun{last, first};
    return slot;
  }

  const EntrySet& live_;
  const EntrySet& claimed_;
  const Order* const order_;
  ClaimedRun (&known_)[2];
};

}  // namespace shmreplay
