#include "index/selectors/selectors.hpp"

#include <cmath>

#include "index/selectors/power.hpp"

namespace shmreplay {
namespace {

// Their sums are taken at once, while the leaves are in this processor's cache and not the next's.
constexpr size_t kManyUpdates = 16;
// A uniform draw tries slots at random, unless it would need more tries than this.
constexpr u32 kMostTries = 32;

}  // namespace

Selectors::Selectors(Memory& memory, const EntrySet& live, const Unclaimed& unclaimed)
    : memory_(memory),
      live_(live),
      unclaimed_(unclaimed),
      derived_(memory.header.derived),
      trees_{{memory.weights[0], memory.header.stale[0], memory.header.used[kSlots],
              config(kSampler).exponent},
             {memory.weights[1], memory.header.stale[1], memory.header.used[kSlots],
              config(kRemover).exponent}},
      tournaments_{{memory.heap_nodes[0], memory, unclaimed,
                    config(kSampler).kind == SelectorKind::max_heap},
                   {memory.heap_nodes[1], memory, unclaimed,
                    config(kRemover).kind == SelectorKind::max_heap}},
      highest_(memory, live) {
  for (const Role role : {kSampler, kRemover}) {
    if (trees_[role].exists()) exponents_.push_back(config(role).exponent);
  }
}

void check_priorities(const double* priorities, size_t count,
                      const std::vector<double>& exponents) {
  const bool is_mild = std::all_of(exponents.begin(), exponents.end(), is_mild_exponent);
  for (size_t i = 0; i < count; ++i) {
    const double priority = priorities[i];
    if (is_mild && is_mild_base(priority)) continue;
    if (!std::isfinite(priority))
      fail(Fault::value, "a priority must be a finite number, not ", priority);
    for (const double exponent : exponents) {
      if (priority < 0) {
        fail(Fault::value, "a Prioritized table takes no negative priority, and got ", priority,
             "; pass its absolute value");
      }
      if (priority && std::pow(priority, exponent) > SumTree::kHeaviest) {
        fail(Fault::value, "priority ", priority, " to the power ", exponent, " is above ",
             SumTree::kHeaviest, "; scale the priorities");
      }
    }
  }
}

// The members are the live slots without gaps: first those not yet drawn in this epoch.
void Selectors::place_member(u32 slot, u32 place) {
  memory_.members[place] = slot;
  memory_.member_places[slot] = place;
}

void Selectors::add_members(Span slots) {
  u32 members = derived_.members, undrawn = derived_.undrawn;
  const u8 drawn = epoch_mark();
  for (u32 slot = slots.first; slot < slots.end(); ++slot) {
    u32 place = members++;
    if (memory_.items[slot].epoch_mark != drawn) {
      if (undrawn != place) place_member(memory_.members[undrawn], place);
      place = undrawn++;
    }
    place_member(slot, place);
  }
  derived_.members = members;
  derived_.undrawn = undrawn;
}

// The gap moves to the end of the undrawn, and then to the end of all.
void Selectors::remove_members(Span slots) {
  u32 members = derived_.members, undrawn = derived_.undrawn;
  for (u32 slot = slots.first; slot < slots.end(); ++slot) {
    u32 gap = memory_.member_places[slot];
    if (gap < undrawn) {
      place_member(memory_.members[--undrawn], gap);
      gap = undrawn;
    }
    if (gap != --members) place_member(memory_.members[members], gap);
  }
  derived_.members = members;
  derived_.undrawn = undrawn;
}

void Selectors::move_to_drawn(u32 slot) {
  const u32 last = --derived_.undrawn;
  place_member(memory_.members[last], memory_.member_places[slot]);
  place_member(slot, last);
}

void Selectors::replay(Span slots) {
  for (Tournament& tournament : tournaments_) {
    if (!tournament.exists()) continue;
    for (u32 slot = slots.first; slot < slots.end(); ++slot) tournament.replay(slot);
  }
}

void Selectors::add(Span slots, Priorities priorities) {
  derived_.last_live = std::max(derived_.last_live, slots.last());
  const bool all_alike = priorities.stride == 0 || slots.count == 1;
  if (all_alike) {
    highest_.note(slots, *priorities.values);
  } else {
    highest_.note_each(slots, priorities.values);
  }
  for (SumTree& tree : trees_) {
    if (!tree.exists()) continue;
    if (all_alike) {
      tree.set_priority(slots, *priorities.values);
    } else {
      tree.set_priorities(slots, priorities.values);
    }
  }
  if (memory_.members) add_members(slots);
  if (!memory_.stamps) return;
  for (u32 slot = slots.first; slot < slots.end(); ++slot)
    memory_.stamps[slot] = ++memory_.header.stamps_issued;
  replay(slots);
}

void Selectors::remove(Span slots) {
  for (SumTree& tree : trees_) {
    if (tree.exists()) tree.set_weights(slots, 0);
  }
  if (memory_.members) remove_members(slots);
  if (memory_.stamps) replay(slots);
}

void Selectors::put_back(u32 slot) {
  for (SumTree& tree : trees_) {
    if (tree.exists()) tree.set_priority({slot, 1}, memory_.items[slot].priority);
  }
  if (memory_.members) add_members({slot, 1});
  if (memory_.stamps) replay({slot, 1});
}

// Not logged: each priority is a single store, and a killed call may have applied a prefix.
void Selectors::update(const u32* slots, const double* priorities, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    highest_.prefetch(slots[i]);
    for (const SumTree& tree : trees_) {
      if (tree.exists()) tree.prefetch(slots[i]);
    }
  }
  for (size_t i = 0; i < count; ++i) {
    memory_.items[slots[i]].priority = priorities[i];
    crash_point();
    if (!memory_.stamps) continue;
    const u64 stamp = ++memory_.header.stamps_issued;
    order_stores();
    memory_.stamps[slots[i]] = stamp;
    replay({slots[i], 1});
  }
  for (size_t i = 0; i < count; ++i) highest_.note({slots[i], 1}, priorities[i]);
  for (SumTree& tree : trees_) {
    if (!tree.exists()) continue;
    double weights[kGroup];
    tree.weigh(priorities, count, weights);
    for (size_t i = 0; !unclaimed_.is_all() && i < count; ++i) {
      if (!unclaimed_.contains(slots[i])) weights[i] = 0;
    }
    for (size_t i = 0; i < count; ++i) tree.set_weight(slots[i], weights[i]);
    if (count >= kManyUpdates) tree.refresh();
  }
}

u32 Selectors::choose(Role role, Random& random, double& probability) {
  probability = 1;
  u32 slot;
  switch (config(role).kind) {
    case SelectorKind::fifo:
      return unclaimed_.this_or_newer(memory_.header.counters.oldest);
    case SelectorKind::lifo:
      return unclaimed_.this_or_older(memory_.header.counters.newest);
    case SelectorKind::min_heap:
    case SelectorKind::max_heap:
      return tournaments_[role].winner();
    case SelectorKind::prioritized:
      if (trees_[role].total() > 0) {
        trees_[role].draw(random, 1, &slot, &probability);
        return slot;
      }
      break;
    case SelectorKind::without_replacement:
      // What a remover has chosen is gone, so it always has the whole table left.
      if (role == kRemover) break;
      probability = 1.0 / unclaimed_.size();
      return memory_.members[random.below(derived_.undrawn)];
    case SelectorKind::uniform:
      break;
  }
  probability = 1.0 / unclaimed_.size();
  if (!unclaimed_.is_all()) return choose_among_unclaimed(random);
  choose_uniformly(random, 1, &slot);
  return slot;
}

u32 Selectors::choose_among_unclaimed(Random& random) const {
  if (unclaimed_.size() < derived_.last_live / kMostTries)
    return unclaimed_.nth(random.below(unclaimed_.size()));
  while (true) {
    const u32 slot = 1 + random.below(derived_.last_live);
    if (unclaimed_.contains(slot)) return slot;
  }
}

// For a table in which nothing is claimed.
void Selectors::choose_uniformly(Random& random, size_t count, u32* slots) const {
  const u32 candidates = derived_.last_live;
  if (live_.size() < candidates / kMostTries) {
    for (size_t i = 0; i < count; ++i) slots[i] = unclaimed_.nth(random.below(live_.size()));
    return;
  }
  Random numbers = random;  // a copy stays in a register
  for (size_t found = 0; found < count;) {
    const u32 slot = 1 + numbers.below(candidates);
    slots[found] = slot;
    found += live_.contains(slot);
  }
  random = numbers;
}

void Selectors::choose_many(Random& random, size_t count, u32* slots, double* probabilities) {
  const SelectorKind kind = config(kSampler).kind;
  if (kind == SelectorKind::prioritized && trees_[kSampler].total() > 0) {
    trees_[kSampler].draw(random, count, slots, probabilities);
  } else if (unclaimed_.is_all() &&
             (kind == SelectorKind::prioritized || kind == SelectorKind::uniform)) {
    choose_uniformly(random, count, slots);
    std::fill_n(probabilities, count, 1.0 / live_.size());
  } else {
    double probability;
    std::fill_n(slots, count, choose(kSampler, random, probability));
    std::fill_n(probabilities, count, probability);
  }
}

WeighedPriorities Selectors::weigh(const double* priorities, size_t count) const {
  WeighedPriorities weighed{priorities, {}};
  for (const Role role : {kSampler, kRemover}) {
    if (!trees_[role].exists()) continue;
    weighed.weights[role].resize(count);
    for (size_t first = 0; first < count; first += kGroup) {
      const size_t group = std::min<size_t>(kGroup, count - first);
      trees_[role].weigh(priorities + first, group, weighed.weights[role].data() + first);
    }
  }
  return weighed;
}

void Selectors::begin_rebuild() {
  derived_.members = derived_.undrawn = derived_.last_live = 0;
  highest_.clear(memory_.header.used[kSlots]);
  for (SumTree& tree : trees_) {
    if (tree.exists()) tree.clear();
  }
}

// For live slots whose priorities are those from `first` on.
void Selectors::rebuild_span(Span slots, const WeighedPriorities& weighed, size_t first) {
  highest_.note_each(slots, weighed.priorities + first);
  for (const Role role : {kSampler, kRemover}) {
    if (trees_[role].exists()) trees_[role].set_leaves(slots, weighed.weights[role].data() + first);
  }
  if (memory_.members) add_members(slots);
  derived_.last_live = std::max(derived_.last_live, slots.last());
}

void Selectors::finish_rebuild() {
  crash_point();
  for (const Role role : {kSampler, kRemover}) {
    if (trees_[role].exists()) trees_[role].add_up();
    if (tournaments_[role].exists()) tournaments_[role].rebuild(memory_.header.used[kSlots]);
  }
}

void Selectors::rebuild(const std::vector<Span>& live_slots, const WeighedPriorities& weighed) {
  begin_rebuild();
  size_t first = 0;
  for (const Span slots : live_slots) {
    rebuild_span(slots, weighed, first);
    first += slots.count;
  }
  finish_rebuild();
}

void Selectors::rebuild() {
  begin_rebuild();
  live_.for_each_span(kGroup, [&](Span slots) {
    double priorities[kGroup];
    for (u32 i = 0; i < slots.count; ++i) priorities[i] = memory_.items[slots.first + i].priority;
    rebuild_span(slots, weigh(priorities, slots.count), 0);
  });
  finish_rebuild();
}

std::string Selectors::audit() {
  const u64 used = memory_.header.used[kSlots];
  double highest = 0;
  for (u32 slot = 1; slot <= used; ++slot) {
    if (!live_.contains(slot)) continue;
    if (slot > derived_.last_live) return "an item lies beyond a uniform draw";
    const Item& item = memory_.items[slot];
    highest = std::max(highest, item.priority);
    if (!memory_.members || !unclaimed_.contains(slot)) continue;
    const u32 place = memory_.member_places[slot];
    if (place >= derived_.members || memory_.members[place] != slot) return "an item is no member";
    if ((place < derived_.undrawn) == (item.epoch_mark == epoch_mark())) return "wrong epoch mark";
  }
  if (memory_.members && derived_.members != unclaimed_.size()) return "stray members";
  if (derived_.members && !derived_.undrawn) return "the epoch should have ended";
  if (highest != highest_.find()) return "wrong highest priority";
  for (const Role role : {kSampler, kRemover}) {
    if (trees_[role].exists() && !trees_[role].audit(memory_.items, unclaimed_))
      return "wrong sum tree";
    if (tournaments_[role].exists() && !tournaments_[role].audit(used)) return "wrong heap";
  }
  return "";
}

}  // namespace shmreplay
