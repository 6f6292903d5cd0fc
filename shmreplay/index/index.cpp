// How items enter and leave.
#include "index/index.hpp"

#include "index/transaction.hpp"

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
  for (size_t i = 0; i < count; ++i) {
    slots[i] = free_.take();
    Item& item = items_[slots[i]];
    item.state = state;
    item.times_sampled = 0;
    item.epoch_mark = 0;
    item.form = Form::fitting;
    crash_point();
  }
  if (state == State::reserved) counters_.reserved += static_cast<u32>(count);
}

void Index::pin(Hold& hold, u32 client, const u32* slots, size_t count) {
  for (size_t i = 0; i < count; ++i) ++items_[slots[i]].pins;
  hold.add(client, slots, count);
}

void Index::discard(const u32* slots, size_t count) {
  for (size_t i = 0; i < count; ++i) doom(slots[i]);
  free_doomed();
}

void Index::count_item(const Item& item, int change) {
  if (item.form == Form::foreign) derived_.foreign += static_cast<u32>(change);
  if (!memory.by_draws_left) return;
  const u32 left = memory.config.max_times_sampled - item.times_sampled;
  memory.by_draws_left[std::min(left, memory.most_draws_left)] += static_cast<u32>(change);
}

// The newcomer joins before the remover chooses, so it can be the one to go.
void Index::admit(u32 slot, Random& random) {
  Item& item = items_[slot];
  if (item.state == State::reserved) --counters_.reserved;
  log.set(item.state, State::live);
  order_[slot].older = counters_.newest;
  order_[slot].newer = 0;
  log.set(counters_.newest ? order_[counters_.newest].newer : counters_.oldest, slot);
  counters_.newest = slot;
  ++counters_.size;
  key_map.add(slot);
  selectors.add(slot);
  episodes.count_insert(slot);
  count_item(item, +1);
  if (counters_.size > memory.config.max_size) {
    double probability;
    remove(selectors.choose(kRemover, random, probability));
    ++counters_.evicted;
  }
}

void Index::remove(u32 slot) {
  Item& item = items_[slot];
  const Order place = order_[slot];
  log.set(item.state, State::removed);
  log.set(place.older ? order_[place.older].newer : counters_.oldest, place.newer);
  log.set(place.newer ? order_[place.newer].older : counters_.newest, place.older);
  --counters_.size;
  key_map.remove(slot);
  selectors.remove(slot);
  episodes.count_removal(slot);
  count_item(item, -1);
  ++derived_.lingering;
  if (item.pins == 0) doom(slot);
}

void Index::doom(u32 slot) {
  items_[slot].chain = derived_.doomed;
  derived_.doomed = slot;
}

// The doomed list and the free list each reverse the order, so a ring is reused in ring order.
void Index::free_doomed() {
  while (const u32 slot = derived_.doomed) {
    Item& item = items_[slot];
    derived_.doomed = item.chain;
    rows.clear(slot);
    episodes.leave(slot);
    if (item.state == State::reserved) --counters_.reserved;
    if (item.state == State::removed) --derived_.lingering;
    order_stores();
    item.state = State::free;
    free_.give(slot);
  }
}

bool Index::sweep(u32 client) {
  const bool swept = leases.sweep(client, [this](u32 slot) {
    if (--items_[slot].pins == 0 && items_[slot].state != State::live) doom(slot);
  });
  free_doomed();
  return swept;
}

void Index::publish(const u32* slots, size_t count, Priorities priorities, Random& random,
                    i64* keys) {
  const u32 born = age_clock();
  for (size_t i = 0; i < count; free_doomed()) {
    const Transaction transaction(header);
    for (const size_t end = std::min(count, i + kChunk); i < end; ++i) {
      const u32 slot = slots[i];
      items_[slot].key = keys[i] = counters_.next_key++;
      items_[slot].priority = priorities.values ? priorities.values[i * priorities.stride]
                                                : selectors.default_priority();
      order_[slot].born = born;
      if (memory.stamps) memory.stamps[slot] = ++header.stamps_issued;
      admit(slot, random);
      ++counters_.inserted;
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
  for (size_t i = 0; i < count; free_doomed()) {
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
  for (; replacement.phase == Replacement::Phase::clearing; free_doomed()) {
    const Transaction transaction(header);
    for (u32 i = 0; i < kChunk && counters_.oldest; ++i, ++counters_.deleted)
      remove(counters_.oldest);
    if (counters_.oldest) continue;
    const u32 reserved = counters_.reserved;
    counters_ = replacement.counters;
    counters_.reserved = reserved;
    // So that the counters add up for those who read them meanwhile.
    counters_.inserted = counters_.consumed + counters_.evicted + counters_.deleted;
    header.finished = 0;
    log.set(replacement.phase, Replacement::Phase::filling);
  }
  for (; replacement.phase == Replacement::Phase::filling; free_doomed()) {
    const Transaction transaction(header);
    u32 slot = replacement.next;
    for (u32 i = 0; i < kChunk && slot; ++i) {
      const u32 next = order_[slot].newer;
      log.set(order_[slot].newer, 0);
      order_stores();
      admit(slot, random);
      ++counters_.inserted;
      slot = next;
    }
    log.set(replacement.next, slot);
    if (slot) continue;
    selectors.end_epoch_if_done();
    log.set(replacement.phase, Replacement::Phase::none);
  }
}

}  // namespace shmreplay
