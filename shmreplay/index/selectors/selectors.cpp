#include "index/selectors/selectors.hpp"

#include <cmath>

#include "index/selectors/power.hpp"

namespace shmreplay {

Selectors::Selectors(Memory& memory)
    : memory_(memory),
      derived_(memory.header.derived),
      trees_{{memory.weights[0], memory.header.stale[0], memory.header.used[kSlots],
              config(kSampler).exponent},
             {memory.weights[1], memory.header.stale[1], memory.header.used[kSlots],
              config(kRemover).exponent}},
      tournaments_{{memory.heap_nodes[0], memory, config(kSampler).kind == SelectorKind::max_heap},
                   {memory.heap_nodes[1], memory, config(kRemover).kind == SelectorKind::max_heap}},
      highest_(memory) {}

void Selectors::check_priorities(const double* priorities, size_t count) const {
  const bool mild =
      is_mild_exponent(config(kSampler).exponent) && is_mild_exponent(config(kRemover).exponent);
  if (mild &&
      std::all_of(priorities, priorities + count, [](double base) { return is_mild_base(base); }))
    return;
  for (size_t i = 0; i < count; ++i) {
    if (!std::isfinite(priorities[i])) {
      fail(Fault::value, "a priority must be a finite number, not ", priorities[i]);
    }
  }
  for (const Role role : {kSampler, kRemover}) {
    if (!trees_[role].exists()) continue;
    for (size_t i = 0; i < count; ++i) {
      const double priority = priorities[i];
      if (mild && is_mild_base(priority)) continue;
      if (priority < 0) {
        fail(Fault::value, "a Prioritized table takes no negative priority, and got ", priority,
             "; pass its absolute value");
      }
      if (trees_[role].weigh(priority) > SumTree::kHeaviest) {
        fail(Fault::value, "priority ", priority, " to the power ", config(role).exponent,
             " is above ", SumTree::kHeaviest, "; scale the priorities");
      }
    }
  }
}

double Selectors::default_priority() {
  const double highest = memory_.header.counters.size ? highest_.find() : 0;
  return highest > 0 ? highest : 1.0;
}

// The members are the live slots without gaps: first those not yet drawn in this epoch.
void Selectors::place_member(u32 slot, u32 place) {
  memory_.members[place] = slot;
  memory_.member_places[slot] = place;
}

void Selectors::add_members(Slots slots) {
  u32 members = derived_.members, undrawn = derived_.undrawn;
  const u8 drawn = epoch_mark();
  for (const u32 slot : slots) {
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
void Selectors::remove_members(Slots slots) {
  u32 members = derived_.members, undrawn = derived_.undrawn;
  for (const u32 slot : slots) {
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

void Selectors::end_epoch_if_done() {
  if (derived_.undrawn || !derived_.members) return;
  ++memory_.header.counters.epoch;
  derived_.undrawn = derived_.members;
}

void Selectors::replay(Slots slots) {
  for (Tournament& tournament : tournaments_) {
    if (!tournament.exists()) continue;
    for (const u32 slot : slots) tournament.replay(slot);
  }
}

void Selectors::add(Slots slots) {
  const Item* const items = memory_.items;
  highest_.note(slots);
  if (memory_.members) add_members(slots);
  for (SumTree& tree : trees_) {
    if (!tree.exists()) continue;
    for (const u32 slot : slots) tree.set_priority(slot, items[slot].priority);
  }
  replay(slots);
}

void Selectors::remove(Slots slots) {
  if (memory_.members) remove_members(slots);
  for (SumTree& tree : trees_) {
    if (!tree.exists()) continue;
    for (const u32 slot : slots) tree.set_weight(slot, 0);
  }
  replay(slots);
}

// Not logged: each priority is a single store, and a killed call may have applied a prefix.
void Selectors::update(const u32* slots, const double* priorities, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    memory_.items[slots[i]].priority = priorities[i];
    crash_point();
    if (!memory_.stamps) continue;
    const u64 stamp = ++memory_.header.stamps_issued;
    order_stores();
    memory_.stamps[slots[i]] = stamp;
    replay({slots + i, 1});
  }
  highest_.note({slots, count});
  for (SumTree& tree : trees_) {
    if (!tree.exists()) continue;
    for (size_t i = 0; i < count; ++i) tree.prefetch(slots[i]);
    double weights[kChunk];
    tree.weigh(priorities, count, weights);
    for (size_t i = 0; i < count; ++i) tree.set_weight(slots[i], weights[i]);
  }
}

u32 Selectors::choose(Role role, Random& random, double& probability) {
  probability = 1;
  u32 candidates = derived_.members;
  switch (config(role).kind) {
    case SelectorKind::fifo:
      return memory_.header.counters.oldest;
    case SelectorKind::lifo:
      return memory_.header.counters.newest;
    case SelectorKind::min_heap:
    case SelectorKind::max_heap:
      return tournaments_[role].winner();
    case SelectorKind::prioritized:
      if (trees_[role].total() > 0) {
        u32 slot;
        trees_[role].draw(random, 1, &slot, &probability);
        return slot;
      }
      break;
    case SelectorKind::without_replacement:
      // What a remover has chosen is gone, so it always has the whole table left.
      if (role == kSampler) candidates = derived_.undrawn;
      break;
    case SelectorKind::uniform:
      break;
  }
  probability = 1.0 / derived_.members;
  return memory_.members[random.below(candidates)];
}

// Any slot is tried first, because its item has to be read anyway. Where it holds none, a member
// is drawn instead, so every item has the same chance. In a full table that is rare.
void Selectors::choose_uniformly(Random& random, size_t count, u32* slots) const {
  const Item* const items = memory_.items;
  const u32 used = static_cast<u32>(memory_.header.used[kSlots]), size = derived_.members;
  const bool dense = size >= used - used / 4;
  for (size_t i = 0; i < count; ++i) {
    slots[i] = dense ? 1 + random.below(used) : 0;
    fetch_ahead(items + slots[i]);
  }
  for (size_t i = 0; i < count; ++i) {
    if (items[slots[i]].state != State::live) slots[i] = memory_.members[random.below(size)];
  }
}

void Selectors::choose_many(Random& random, size_t count, u32* slots, double* probabilities) {
  const SelectorKind kind = config(kSampler).kind;
  if (kind == SelectorKind::prioritized && trees_[kSampler].total() > 0) {
    trees_[kSampler].draw(random, count, slots, probabilities);
  } else if (kind == SelectorKind::prioritized || kind == SelectorKind::uniform) {
    const u32 size = derived_.members;
    choose_uniformly(random, count, slots);
    std::fill_n(probabilities, count, 1.0 / size);
  } else {
    double probability;
    std::fill_n(slots, count, choose(kSampler, random, probability));
    std::fill_n(probabilities, count, probability);
  }
}

void Selectors::rebuild() {
  const u64 used = memory_.header.used[kSlots];
  derived_.members = derived_.undrawn = 0;
  highest_.clear(used);
  for (u32 slot = 1; slot <= used; ++slot) {
    if (memory_.items[slot].state != State::live) continue;
    highest_.note({&slot, 1});
    if (memory_.members) add_members({&slot, 1});
  }
  crash_point();
  for (const Role role : {kSampler, kRemover}) {
    if (trees_[role].exists()) trees_[role].rebuild(memory_.items);
    if (tournaments_[role].exists()) tournaments_[role].rebuild(used);
  }
}

std::string Selectors::audit() {
  const u64 used = memory_.header.used[kSlots];
  double highest = 0;
  for (u32 slot = 1; slot <= used; ++slot) {
    const Item& item = memory_.items[slot];
    if (item.state != State::live) continue;
    highest = std::max(highest, item.priority);
    if (!memory_.members) continue;
    const u32 place = memory_.member_places[slot];
    if (place >= derived_.members || memory_.members[place] != slot) return "an item is no member";
    if ((place < derived_.undrawn) == (item.epoch_mark == epoch_mark())) return "wrong epoch mark";
  }
  if (memory_.members && derived_.members != memory_.header.counters.size) return "stray members";
  if (derived_.members && !derived_.undrawn) return "the epoch should have ended";
  if (highest != highest_.find()) return "wrong highest priority";
  for (const Role role : {kSampler, kRemover}) {
    if (trees_[role].exists() && !trees_[role].audit(memory_.items)) return "wrong sum tree";
    if (tournaments_[role].exists() && !tournaments_[role].audit(used)) return "wrong heap";
  }
  return "";
}

}  // namespace shmreplay
