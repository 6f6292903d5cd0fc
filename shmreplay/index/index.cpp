// How items enter and leave.
#include "index/index.hpp"

#include "storage/transaction.hpp"

namespace shmreplay {

Index::Index(Memory& table_memory)
    : memory(table_memory),
      header(memory.header),
      log(header.undo, memory.control().data(), memory.arena_data().data()),
      limiter(memory),
      selectors(memory),
      key_map(memory),
      episodes(memory),
      rows(memory, log),
      leases(memory),
      items_(memory.items),
      order_(memory.order),
      counters_(header.counters),
      derived_(header.derived),
      free_(header, memory.items) {}

size_t Index::room_for(size_t wanted) {
  if (wanted == 1 || derived_.free_count[kSlots] >= wanted) return wanted;
  const u64 last = std::min(memory.ceiling(kSlots), memory.ceiling(kRows));
  const u64 room = derived_.free_count[kSlots] + last - std::min(last, header.used[kSlots]);
  return std::clamp<u64>(room, 1, wanted);
}

void Index::require_slots(size_t count) {
  // What readers have finished with is better than new memory.
  if (derived_.lingering &&
      (derived_.free_count[kSlots] < count || memory.runs || !rows.arena.empty()))
    sweep(0);
  if (derived_.free_count[kSlots] >= count) return;
  memory.require_spare(kSlots, count);
  if (memory.runs) return;
  const u64 last = header.used[kSlots] + count - derived_.free_count[kSlots];
  memory.require_entry(kRows, last);
  header.used[kRows] = std::max(header.used[kRows], last);
}

void Index::take(State state, size_t count, u32* slots) {
  free_.take(count, slots);
  Item* const items = items_;
  for (const u32 slot : Slots{slots, count}) {
    Item& item = items[slot];
    item.state = state;
    item.times_sampled = 0;
    item.epoch_mark = 0;
    item.form = Form::fitting;
    crash_point();
  }
  if (state == State::reserved) counters_.reserved += static_cast<u32>(count);
}

void Index::pin(Pins& pins, u32 client, const u32* slots, size_t count) {
  for (size_t i = 0; i < count; ++i) ++items_[slots[i]].pins;
  pins.add(client, slots, count);
}

void Index::discard(const u32* slots, size_t count) {
  for (size_t i = 0; i < count; ++i) queue_to_free(slots[i]);
  free_queued();
}

void Index::count_item(const Item& item, int change) {
  if (item.form == Form::foreign) derived_.foreign += static_cast<u32>(change);
  if (!memory.by_draws_left) return;
  const u32 left = memory.config.max_times_sampled - item.times_sampled;
  memory.by_draws_left[std::min(left, memory.most_draws_left)] += static_cast<u32>(change);
}

void Index::set_states(Slots slots, State state) {
  log.set_each(
      slots.count, [&](size_t i) -> State& { return items_[slots.first[i]].state; }, state);
}

// Newcomers join before the remover chooses, so one of them can be the one to go.
void Index::admit(Slots slots, Random& random) {
  u32 newest = counters_.newest, reserved = 0, foreign = 0;
  log.set(newest ? order_[newest].newer : counters_.oldest, slots.first[0]);
  for (size_t i = 0; i < slots.count; ++i) {
    const u32 slot = slots.first[i];
    reserved += items_[slot].state == State::reserved;
    foreign += items_[slot].form == Form::foreign;
    order_[slot].older = std::exchange(newest, slot);
    order_[slot].newer = i + 1 < slots.count ? slots.first[i + 1] : 0;
    key_map.add(slot);
  }
  set_states(slots, State::live);
  counters_.newest = newest;
  counters_.reserved -= reserved;
  counters_.size += static_cast<u32>(slots.count);
  counters_.inserted += slots.count;
  selectors.add(slots);
  episodes.count_inserts(slots);
  for (size_t i = 0; (foreign || memory.by_draws_left) && i < slots.count; ++i)
    count_item(items_[slots.first[i]], +1);
  if (counters_.size <= memory.config.max_size) return;
  const u32 excess = counters_.size - memory.config.max_size;
  counters_.evicted += excess;
  if (memory.config.remover.kind == SelectorKind::fifo) return remove_oldest(excess);
  double probability;
  remove(selectors.choose(kRemover, random, probability));
}

// Together, newcomers must lead to the same table as one by one: either they evict nothing, or they
// evict older items whose going does not depend on them.
size_t Index::most_to_admit_together() const {
  const u32 most = memory.config.max_size;
  const bool in_order = memory.config.remover.kind == SelectorKind::fifo && !episodes.in_use();
  return in_order ? most : std::max<u32>(1, most - counters_.size);
}

void Index::remove_oldest(size_t count) {
  u32 slots[kChunk];
  u32 slot = counters_.oldest;
  for (size_t i = 0; i < count; ++i, slot = follow(order_[slot].newer, slot + 1)) {
    slots[i] = slot;
    fetch_ahead(items_ + slot + count);  // in a ring, the next call's
  }
  if (count) remove_neighbours({slots, count});
}

void Index::remove_neighbours(Slots slots) {
  const u32 older = order_[slots.first[0]].older, newer = order_[slots.end()[-1]].newer;
  set_states(slots, State::removed);
  log.set(older ? order_[older].newer : counters_.oldest, newer);
  log.set(newer ? order_[newer].older : counters_.newest, older);
  counters_.size -= static_cast<u32>(slots.count);
  derived_.lingering += static_cast<u32>(slots.count);
  selectors.remove(slots);
  episodes.count_removals(slots);
  for (size_t i = 0; (derived_.foreign || memory.by_draws_left) && i < slots.count; ++i)
    count_item(items_[slots.first[i]], -1);
  u32 to_free = derived_.to_free;
  for (const u32 slot : slots) {
    key_map.remove(slot);
    if (items_[slot].pins == 0) items_[slot].chain = std::exchange(to_free, slot);
  }
  derived_.to_free = to_free;
}

void Index::queue_to_free(u32 slot) {
  items_[slot].chain = derived_.to_free;
  derived_.to_free = slot;
}

// The doomed list and the free list each reverse the order, so a ring is reused in ring order.
void Index::free_queued() {
  if (!derived_.to_free) return;
  if (memory.runs || !rows.arena.empty() || episodes.in_use()) {
    for (u32 slot = derived_.to_free; slot; slot = items_[slot].chain) {
      rows.clear(slot);
      episodes.leave(slot);
    }
    order_stores();
  }
  u32 reserved = 0, removed = 0;
  free_.give_all(std::exchange(derived_.to_free, 0), [&](Item& item) {
    reserved += item.state == State::reserved;
    removed += item.state == State::removed;
    item.state = State::free;
    crash_point();
  });
  counters_.reserved -= reserved;
  derived_.lingering -= removed;
}

bool Index::sweep(u32 client) {
  const bool swept = leases.sweep(client, [this](u32 slot) {
    if (--items_[slot].pins == 0 && items_[slot].state != State::live) queue_to_free(slot);
  });
  free_queued();
  return swept;
}

void Index::publish(const u32* slots, size_t count, Priorities priorities, Random& random,
                    i64* keys) {
  const u32 born = age_clock();
  for (size_t i = 0; i < count; free_queued()) {
    const Transaction transaction(header);
    for (const size_t end = std::min(count, i + kChunk); i < end;) {
      const Slots group{slots + i, std::min(end - i, most_to_admit_together())};
      const double highest = priorities.values ? 0 : selectors.default_priority();
      const Priorities given = priorities.values ? priorities : Priorities{&highest, 0};
      i64 key = counters_.next_key;
      for (const u32 slot : group) {
        items_[slot].key = keys[i] = key++;
        items_[slot].priority = given.values[i++ * given.stride];
        order_[slot].born = born;
        if (memory.stamps) memory.stamps[slot] = ++header.stamps_issued;
      }
      counters_.next_key = key;
      admit(group, random);
      selectors.end_epoch_if_done();
    }
  }
}

size_t Index::update(const i64* keys, const double* priorities, size_t count) {
  size_t updated = 0;
  for (size_t first = 0; first < count; first += kChunk) {
    const size_t chunk = std::min<size_t>(kChunk, count - first);
    u32 slots[kChunk];
    double values[kChunk];
    key_map.find(keys + first, chunk, slots);
    size_t live = 0;
    for (size_t i = 0; i < chunk; ++i) {
      slots[live] = slots[i];
      values[live] = priorities[first + i];
      live += slots[i] != 0;
    }
    selectors.update(slots, values, live);
    updated += live;
  }
  return updated;
}

size_t Index::erase(const i64* keys, size_t count) {
  const u64 deleted_before = counters_.deleted;
  for (size_t i = 0; i < count; free_queued()) {
    const Transaction transaction(header);
    for (const size_t end = std::min(count, i + kChunk); i < end; ++i) {
      const u32 slot = key_map.find(keys[i]);
      if (!slot) continue;
      counters_.refunded += limiter.refunds(counters_, items_[slot]);
      remove(slot);
      ++counters_.deleted;
      selectors.end_epoch_if_done();
    }
  }
  return counters_.deleted - deleted_before;
}

void Index::replace_contents(u32 first, const Counters& counters, Random& random) {
  header.replacement.next = first;
  header.replacement.counters = counters;
  order_stores();
  header.replacement.phase = Replacement::Phase::clearing;
  order_stores();
  carry_out_replacement(random);
}

void Index::carry_out_replacement(Random& random) {
  Replacement& replacement = header.replacement;
  for (; replacement.phase == Replacement::Phase::clearing; free_queued()) {
    const Transaction transaction(header);
    const u32 count = std::min(kChunk, counters_.size);
    remove_oldest(count);
    counters_.deleted += count;
    if (counters_.oldest) continue;
    const u32 reserved = counters_.reserved;
    counters_ = replacement.counters;
    counters_.reserved = reserved;
    // So that the counters add up for those who read them meanwhile.
    counters_.inserted = counters_.consumed + counters_.evicted + counters_.deleted;
    header.finished = 0;
    log.set(replacement.phase, Replacement::Phase::filling);
  }
  for (; replacement.phase == Replacement::Phase::filling; free_queued()) {
    const Transaction transaction(header);
    u32 slot = replacement.next;
    for (u32 i = 0; i < kChunk && slot; ++i) {
      const u32 next = order_[slot].newer;
      log.set(order_[slot].newer, 0);
      order_stores();
      admit({&slot, 1}, random);
      slot = next;
    }
    log.set(replacement.next, slot);
    if (slot) continue;
    selectors.end_epoch_if_done();
    log.set(replacement.phase, Replacement::Phase::none);
  }
}

}  // namespace shmreplay
