// How items enter.
#include "index/index.hpp"
#include "storage/transaction.hpp"

namespace shmreplay {

Index::Index(Memory& table_memory)
    : memory(table_memory),
      header(memory.header),
      log(header.undo, memory.control().data(), memory.arena_data().data()),
      limiter(memory),
      slots(memory, kSlots),
      live(memory.slot_sets, kLive, header.derived.slots.counts, header.used[kSlots]),
      detached(memory.slot_sets, kDetached, header.derived.slots.counts, header.used[kSlots]),
      claimed(memory.slot_sets, kClaimed, header.derived.slots.counts, header.used[kSlots]),
      unclaimed(memory, live, claimed),
      selectors(memory, live, unclaimed),
      key_map(memory, live),
      episodes(memory),
      blobs(memory, log),
      chunks(memory, blobs),
      leases(memory),
      items_(memory.items),
      order_(memory.order),
      counters_(header.counters),
      derived_(header.derived) {}

void Index::fetch_shared_lines() const {
  constexpr u64 kLogBytes = 3 * kCacheLine;
  const auto* const first = reinterpret_cast<const char*>(&header.transaction);
  fetch_to_write(first,
                 static_cast<u64>(reinterpret_cast<const char*>(&header.undo) - first) + kLogBytes);
  fetch_to_write(memory.leases_to_sweep);
  const SetArrays& sets = memory.slot_sets;
  const u32 next = derived_.slots.cursor, oldest = counters_.oldest;
  for (const u32 slot : {next, oldest}) {
    fetch_to_write(sets.words[kLive] + slot / 64);
    fetch_to_write(sets.words[kFree] + slot / 64);
    fetch_to_write(sets.blocks + (slot >> SetArrays::kBlockBits));
    fetch_to_write(sets.regions + (slot >> SetArrays::kRegionBits));
    fetch_to_write(order_ + slot);
  }
  fetch_to_write(order_ + counters_.newest);
  fetch_to_write(items_ + next);
  fetch_to_write(memory.leases + derived_.free_leases.head);
  fetch_to_write(key_map.buckets_from(counters_.next_key, 1).heads);
  fetch_to_write(key_map.buckets_from(counters_.next_key - counters_.size, 1).heads);
  fetch_ahead(items_ + derived_.highest_slot);
}

// It guesses that the table is a ring. The counters may be changing, which only spoils the guess.
void Index::fetch_for_publishing(u32 count, u32 earlier) const {
  const i64 key = counters_.next_key + earlier;
  fetch_to_write(key_map.buckets_from(key, 1).heads, count * sizeof(u32));
  const bool evicts_oldest =
      memory.config.remover.kind == SelectorKind::fifo && counters_.size == memory.config.max_size;
  if (!evicts_oldest) return;
  const u64 oldest = u64{counters_.oldest} + earlier;
  fetch_ahead(items_ + oldest, count * sizeof(Item));
  fetch_ahead(order_ + oldest, count * sizeof(Order));
  if (memory.runs) fetch_ahead(memory.runs + oldest, count * sizeof(Run));
  fetch_to_write(key_map.buckets_from(key - counters_.size, 1).heads, count * sizeof(u32));
}

// Stores, since a processor drops most of a long run of prefetches for another's lines.
void Index::touch(Span taken) {
  std::fill_n(items_ + taken.first, taken.count, Item{});
  std::fill_n(order_ + taken.first, taken.count, Order{});
}

size_t Index::room_for(size_t wanted) const {
  if (wanted == 1 || slots.free.size() >= wanted) return wanted;
  return std::clamp<u64>(slots.room(), 1, wanted);
}

// How many slots stay free between a ring's newest item and its oldest. An item that is evicted
// while it is being read is then free again before its turn comes, and the ring keeps its order.
u32 Index::ring_gap() const {
  constexpr u32 kMostSlots = 2048, kMostBytesBits = 20;
  if (memory.config.remover.kind != SelectorKind::fifo) return 0;
  const u32 row_bits = 64 - static_cast<u32>(__builtin_clzll(header.rows.bytes | 1));
  const u32 by_bytes = static_cast<u32>(u64{1} << kMostBytesBits >> row_bits);
  return std::min({memory.config.max_size / 32, kMostSlots, by_bytes});
}

void Index::require_slots(size_t count) {
  const u32 gap = ring_gap();
  const bool items_hold_more = memory.runs || !blobs.arena.empty();
  // What readers have finished with is better than new memory.
  if (detached.size() && (slots.free.size() < count + gap || items_hold_more)) clear_up();
  slots.require(count, gap);
}

void Index::require_chunks(size_t count) {
  if (chunks.allocator.free.size() < count) sweep(0);
  chunks.allocator.require(count);
}

void Index::take(size_t most, SlotSpans& taken) {
  const u32 wanted = static_cast<u32>(std::min<size_t>(most, SlotSpans::kMostSlots));
  taken.span_count = taken.slot_count = 0;
  do {
    const Span span = slots.take(wanted - taken.slot_count);
    taken.spans[taken.span_count++] = span;
    taken.slot_count += span.count;
  } while (taken.slot_count < wanted && taken.span_count < Lease::kSpans);
  crash_point();
}

void Index::discard(Span taken) {
  blobs.release(taken);
  slots.give(taken);
}

void Index::take_pinned(size_t count, Pins& pins, u32 client) {
  while (count) {
    const Span span = slots.take(static_cast<u32>(std::min<size_t>(count, kGroup)));
    u32 numbers[kGroup];
    for (u32 i = 0; i < span.count; ++i) {
      const u32 slot = span.first + i;
      numbers[i] = slot;
      items_[slot] = {kNoKey, 0, 0, 1, 0, 0, Form::fitting, false, 0};
      order_[slot] = {};
      if (memory.runs) memory.runs[slot] = {};
    }
    detached.add(span);
    order_stores();  // repair reads the fields of whatever is pinned
    pins.add(client, numbers, span.count);
    count -= span.count;
  }
}

void Index::set_reserved(u32 slot, bool reserved) {
  items_[slot].reserved = reserved;
  crash_point();
  counters_.reserved += reserved ? 1 : -1u;
}

// Newcomers must lead to the same table together as one by one: either they evict nothing, or they
// evict older items whose going does not depend on them.
u32 Index::most_to_admit_together() const {
  const u32 most = memory.config.max_size;
  const bool evicts_oldest = memory.config.remover.kind == SelectorKind::fifo;
  const u32 together = evicts_oldest ? most : std::max<u32>(1, most - counters_.size);
  // Items that leave one by one each take room in the log.
  return counters_.claimed || counters_.floor ? std::min(together, kGroup) : together;
}

// Makes the slots live, as the items of `fields` from `first` on.
void Index::admit(Span group, const NewFields& fields, size_t first, i64* keys) {
  const double highest = fields.priorities.values ? 0 : selectors.default_priority();
  const Priorities priorities =
      fields.priorities.values ? fields.priorities.from(first) : Priorities{&highest, 0};
  const u32* const item_episodes = fields.episodes ? fields.episodes + first : nullptr;
  const u32 born = age_clock();
  const i64 first_key = counters_.next_key;
  Item* const items = items_ + group.first;
  Order* const order = order_ + group.first;

  // Nobody can see these slots yet, so their own fields need no log.
  const u32 pins = fields.pins;
  const Form form = fields.form;
  for (u32 done = 0; done < group.count;) {
    const KeyMap::Buckets buckets = key_map.buckets_from(first_key + done, group.count - done);
    for (size_t i = done; i < done + buckets.count; ++i) {
      const i64 key = first_key + static_cast<i64>(i);
      const double priority = priorities.values[i * priorities.stride];
      const u32 chain = std::exchange(buckets.heads[i - done], static_cast<u32>(group.first + i));
      items[i] = {key, priority, 0, pins, chain, 0, form, false, 0};
      keys[i] = key;
    }
    done += buckets.count;
  }
  for (u32 i = 0; i < group.count; ++i) {
    const u32 slot = group.first + i;
    order[i] = {slot - 1, slot + 1, item_episodes ? item_episodes[i] : 0, born};
  }
  order_[group.first].older = counters_.newest;
  order_[group.last()].newer = 0;

  if (counters_.newest) {
    log.set(order_[counters_.newest].newer, group.first);
  } else {
    counters_.oldest = group.first;
  }
  live.add(group, log);
  counters_.newest = group.last();
  counters_.next_key += group.count;
  counters_.size += group.count;
  counters_.inserted += group.count;
  if (!item_episodes) counters_.episodes += group.count;
  selectors.add(group, priorities);
  if (fields.form == Form::foreign || memory.by_draws_left) count_items(group, +1);
  if (memory.versions) check_versions(group, fields, first);
}

// Newcomers join before the remover chooses, so one of them can be the one to go.
void Index::publish(const SlotSpans& taken, const NewFields& fields, Random& random, i64* keys) {
  const Span* span = taken.begin();
  u32 done = 0, done_in_span = 0;
  while (done < taken.slot_count) {
    const Transaction transaction(header);
    do {
      const u32 count = std::min(span->count - done_in_span, most_to_admit_together());
      admit({span->first + done_in_span, count}, fields, done, keys + done);
      if (counters_.size > memory.config.max_size)
        evict(counters_.size - memory.config.max_size, random);
      selectors.end_epoch_if_done();
      done += count;
      done_in_span += count;
      if (done_in_span == span->count) {
        ++span;
        done_in_span = 0;
      }
    } while (done < taken.slot_count && log.has_room());
    transaction.commit();  // The insert's commit: a kill before this line undoes it.
    blobs.release_queued();
  }
}

i64 Index::publish_one(u32 slot, const NewFields& fields, Random& random) {
  i64 key;
  const Transaction transaction(header);
  admit({slot, 1}, fields, 0, &key);
  if (counters_.size > memory.config.max_size) evict(1, random);
  selectors.end_epoch_if_done();
  transaction.commit();  // The insert's commit: a kill before this line undoes it.
  blobs.release_queued();
  return key;
}

i64 Index::publish_pinned(u32 slot, Priorities priority, Random& random) {
  detached.remove({slot, 1});
  return publish_one(slot, {priority, Form::fitting, nullptr, items_[slot].pins}, random);
}

}  // namespace shmreplay
