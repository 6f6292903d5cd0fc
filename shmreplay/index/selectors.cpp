#include "index/selectors.hpp"

#include <cmath>

namespace shmreplay {

Selectors::Selectors(Memory& memory)
    : memory_(memory),
      derived_(memory.header.derived),
      trees_{{memory.weights[0], memory.header.stale[0], memory.header.used[kSlots],
              config(kSampler).exponent},
             {memory.weights[1], memory.header.stale[1], memory.header.used[kSlots],
              config(kRemover).exponent}},
      tournaments_{{memory.champions[0], memory, config(kSampler).kind == SelectorKind::max_heap},
                   {memory.champions[1], memory, config(kRemover).kind == SelectorKind::max_heap}},
      highest_(memory) {}

void Selectors::check_priorities(const double* priorities, size_t count) const {
  for (size_t i = 0; i < count; ++i) {
    if (!std::isfinite(priorities[i])) {
      fail(Fault::value, "a priority must be a finite number, not ", priorities[i]);
    }
  }
  for (const Role role : {kSampler, kRemover}) {
    if (!trees_[role].exists()) continue;
    const bool mild = std::abs(config(role).exponent) <= 8;
    for (size_t i = 0; i < count; ++i) {
      const double priority = priorities[i];
      if (mild && priority >= 1e-30 && priority <= 1e30) continue;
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

void Selectors::add_member(u32 slot) {
  u32 place = derived_.members++;
  if (memory_.items[slot].epoch_mark != epoch_mark()) {
    if (derived_.undrawn != place) place_member(memory_.members[derived_.undrawn], place);
    place = derived_.undrawn++;
  }
  place_member(slot, place);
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

void Selectors::add(u32 slot) {
  const double priority = memory_.items[slot].priority;
  highest_.note(slot, priority);
  if (memory_.members) add_member(slot);
  for (const Role role : {kSampler, kRemover}) {
    if (trees_[role].exists()) trees_[role].set_priority(slot, priority);
    if (tournaments_[role].exists()) tournaments_[role].replay(slot);
  }
}

void Selectors::remove(u32 slot) {
  if (memory_.members) {
    if (memory_.member_places[slot] < derived_.undrawn) move_to_drawn(slot);
    const u32 last = --derived_.members;
    if (memory_.member_places[slot] != last)
      place_member(memory_.members[last], memory_.member_places[slot]);
  }
  for (const Role role : {kSampler, kRemover}) {
    if (trees_[role].exists()) trees_[role].set_weight(slot, 0);
    if (tournaments_[role].exists()) tournaments_[role].replay(slot);
  }
}

// Not logged: each priority is a single store, and a killed call may have applied a prefix.
void Selectors::update(const u32* slots, const double* priorities, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const u32 slot = slots[i];
    memory_.items[slot].priority = priorities[i];
    crash_point();
    highest_.note(slot, priorities[i]);
    if (!memory_.stamps) continue;
    const u64 stamp = ++memory_.header.stamps_issued;
    order_stores();
    memory_.stamps[slot] = stamp;
    for (Tournament& tournament : tournaments_) {
      if (tournament.exists()) tournament.replay(slot);
    }
  }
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

void Selectors::choose_many(Random& random, size_t count, u32* slots, double* probabilities) {
  const SelectorKind kind = config(kSampler).kind;
  if (kind == SelectorKind::prioritized && trees_[kSampler].total() > 0) {
    trees_[kSampler].draw(random, count, slots, probabilities);
  } else if (kind == SelectorKind::prioritized || kind == SelectorKind::uniform) {
    const u32 size = derived_.members;
    const u32* const members = memory_.members;
    for (size_t i = 0; i < count; ++i) {
      slots[i] = random.below(size);
      __builtin_prefetch(members + slots[i]);
    }
    for (size_t i = 0; i < count; ++i) slots[i] = members[slots[i]];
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
    highest_.note(slot, memory_.items[slot].priority);
    if (memory_.members) add_member(slot);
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
