// How items change and leave, and how their slots become free.
#include "index/index.hpp"
#include "storage/transaction.hpp"

namespace shmreplay {

void Index::count_items(Span group, int change) {
  for (u32 slot = group.first; slot < group.end(); ++slot) {
    const Item& item = items_[slot];
    if (item.form == Form::foreign) derived_.foreign += static_cast<u32>(change);
    if (!memory.by_draws_left) continue;
    const u32 left = memory.config.max_times_sampled - item.times_drawn;
    memory.by_draws_left[std::min(left, memory.most_draws_left)] += static_cast<u32>(change);
  }
}

// More than one go together only under a Fifo remover.
void Index::evict(u32 count, Random& random) {
  if (memory.config.remover.kind == SelectorKind::fifo && !counters_.claimed) {
    remove_oldest(count);
  } else {
    double probability;
    for (u32 i = 0; i < count; ++i) remove({selectors.choose(kRemover, random, probability), 1});
  }
  counters_.evicted += count;
  counters_.refunded += limiter.refunded_evictions(counters_, count);
}

// For items that follow each other in the order too, and of which all or none are claimed.
void Index::remove(Span neighbours) {
  const u32 older = order_[neighbours.first].older, newer = order_[neighbours.last()].newer;
  log.set(older ? order_[older].newer : counters_.oldest, newer);
  log.set(newer ? order_[newer].older : counters_.newest, older);
  take_out(neighbours);
}

void Index::remove_oldest(u32 count) {
  u32 oldest = counters_.oldest;
  while (count) {
    Span group{oldest, 1};
    if (items_[oldest].pins == 0) {
      group.count = free_oldest(oldest, count);
    } else {
      while (group.count < count && order_[group.last()].newer == group.end()) ++group.count;
      take_out(group);
    }
    oldest = order_[group.last()].newer;
    count -= group.count;
  }
  counters_.oldest = oldest;
  log.set(oldest ? order_[oldest].older : counters_.newest, 0);
}

// What take_out() does, with no hashing, for the ring's common case: from an unpinned item on, for
// as long as slots and keys are consecutive and nothing is pinned. Returns how many items that
// were.
u32 Index::free_oldest(u32 first, u32 most) {
  const Item* const items = items_ + first;
  const Order* const order = order_ + first;
  const i64 first_key = items[0].key;
  const KeyMap::Buckets buckets = key_map.buckets_from(first_key, most);
  u32 count = 0;
  do {
    key_map.unlink(buckets.heads + count, first + count);
    ++count;
  } while (count < buckets.count && order[count - 1].newer == first + count &&
           items[count].pins == 0 && items[count].key == first_key + count);

  u32 episodes_ended = count;
  if (episodes.in_use()) {
    episodes_ended = 0;
    for (u32 i = 0; i < count; ++i) episodes.prefetch(order[i].episode);
    for (u32 i = 0; i < count; ++i) episodes_ended += episodes.remove_live(order[i].episode, kFree);
  }
  episodes.count_ended(episodes_ended);
  count_out({first, count});
  free_rows_and_slots({first, count});
  return count;
}

// For live items that the order no longer lists. Freeing changes only what is derived, and nothing
// is taken before the transaction ends, so it can still be rolled back.
void Index::take_out(Span group) {
  u32 any_pins = 0;
  for (u32 slot = group.first; slot < group.end(); ++slot) any_pins |= items_[slot].pins;
  u32 episodes_ended = 0;
  for (u32 slot = group.first; slot < group.end(); ++slot)
    episodes_ended += episodes.remove_live(order_[slot].episode, any_pins ? kDetached : kFree);
  episodes.count_ended(episodes_ended);
  count_out(group);
  if (!any_pins) {
    key_map.remove(group);
    return free_rows_and_slots(group);
  }
  detached.add(group);
  for (u32 slot = group.first; slot < group.end(); ++slot) {
    if (items_[slot].pins == 0) free_detached({slot, 1});
  }
}

void Index::count_out(Span group) {
  live.remove(group, log);
  counters_.size -= group.count;
  if (counters_.claimed && claimed.contains(group.first)) {
    unclaimed.note_removal(group);
    claimed.remove(group);
    counters_.claimed -= group.count;
  } else {
    selectors.remove(group);
  }
  if (derived_.foreign || memory.by_draws_left) count_items(group, -1);
}

void Index::free_rows_and_slots(Span group) {
  if (memory.runs) {
    const Run* const runs = memory.runs;
    const u32 bits = header.rows.chunk_bits;
    for (u32 slot = group.first; slot < group.end(); ++slot) {
      if (runs[slot].length) chunks.drop_run(runs[slot].first >> bits);
    }
  } else {
    blobs.queue_release(group);
  }
  slots.give(group);
  crash_point();
}

void Index::free_detached(Span group) {
  for (u32 slot = group.first; counters_.reserved && slot < group.end(); ++slot)
    counters_.reserved -= items_[slot].reserved;
  episodes.remove_detached(group);
  detached.remove(group);
  key_map.remove(group);
  free_rows_and_slots(group);
}

void Index::unpin(const Lease& lease, u64 entries) {
  Item* const items = items_;
  if (detached.size() == 0) {
    if (~entries)
      return for_each_bit(entries, [&](u32 entry) { --items[lease.slots[entry]].pins; });
    for (const u32 slot : lease.slots) --items[slot].pins;
    return;
  }
  Span unpinned{0, 0};  // a queue's batch is freed as one span
  for_each_bit(entries, [&](u32 entry) {
    const u32 slot = lease.slots[entry];
    if (--items[slot].pins || !detached.contains(slot)) return;
    if (slot != unpinned.end()) {
      if (unpinned.count) free_detached(unpinned);
      unpinned = {slot, 0};
    }
    ++unpinned.count;
  });
  if (unpinned.count) free_detached(unpinned);
}

bool Index::sweep(u32 client) {
  const auto abandon = [this](Lease& lease) { abandon_claim(lease); };
  const bool swept = leases.sweep(client, abandon, [this](const Lease& lease, u64 entries) {
    if (holds_pins(lease)) return unpin(lease, entries);
    for_each_bit(entries, [&](u32 entry) {
      const Span span = span_of(lease, entry);
      if (lease.purpose == Purpose::streaming) {
        chunks.release_chain(span);
      } else {
        counters_.reserved -= span.count;
        discard(span);
      }
    });
  });
  blobs.release_queued();
  return swept;
}

size_t Index::update(const i64* keys, const double* priorities, size_t count) {
  size_t updated = 0;
  for (size_t first = 0; first < count; first += kGroup) {
    const size_t group = std::min<size_t>(kGroup, count - first);
    u32 found[kGroup];
    double values[kGroup];
    key_map.find(keys + first, group, found);
    size_t live_keys = 0;
    for (size_t i = 0; i < group; ++i) {
      const u32 slot = found[i];
      found[live_keys] = slot;
      values[live_keys] = priorities[first + i];
      live_keys += slot != 0;
    }
    selectors.update(found, values, live_keys);
    updated += live_keys;
  }
  return updated;
}

size_t Index::erase(const i64* keys, size_t count) {
  const u64 deleted_before = counters_.deleted;
  for (size_t first = 0; first < count; first += kGroup) {
    const size_t group = std::min<size_t>(kGroup, count - first);
    u32 found[kGroup];
    key_map.find(keys + first, group, found);
    const Transaction transaction(header);
    for (size_t i = 0; i < group; ++i) {
      const u32 slot = found[i];
      if (!live.contains(slot)) continue;  // the key is dead, or has come twice
      counters_.refunded += limiter.refunds(counters_, memory.config.times_sampled(items_[slot]));
      remove({slot, 1});
      ++counters_.deleted;
      selectors.end_epoch_if_done();
    }
    transaction.commit();
    blobs.release_queued();
  }
  return counters_.deleted - deleted_before;
}

}  // namespace shmreplay
