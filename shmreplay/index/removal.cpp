// How items change and leave, and how their slots become free.
#include "index/index.hpp"
#include "storage/transaction.hpp"

namespace shmreplay {

void Index::count_items(Span group, int change) {
  for (u32 slot = group.first; slot < group.end(); ++slot) {
    const Item& item = items_[slot];
    if (item.form == Form::foreign) derived_.foreign += static_cast<u32>(change);
    if (!memory.by_draws_left) continue;
    const u32 left = memory.config.max_times_sampled - item.times_sampled;
    memory.by_draws_left[std::min(left, memory.most_draws_left)] += static_cast<u32>(change);
  }
}

// Removes all the excess under a Fifo remover, and otherwise one item.
void Index::evict_excess(Random& random) {
  u32 evicted = 1;
  if (memory.config.remover.kind == SelectorKind::fifo) {
    evicted = std::min(counters_.size - memory.config.max_size, SlotSpans::kMostSlots);
    remove_oldest(evicted);
  } else {
    double probability;
    remove(selectors.choose(kRemover, random, probability));
  }
  counters_.evicted += evicted;
  counters_.refunded += limiter.refunded_evictions(counters_, evicted);
}

void Index::remove(u32 slot) {
  const u32 older = order_[slot].older, newer = order_[slot].newer;
  log.set(older ? order_[older].newer : counters_.oldest, newer);
  log.set(newer ? order_[newer].older : counters_.newest, older);
  take_out({slot, 1});
}

void Index::remove_oldest(u32 count) {
  u32 oldest = counters_.oldest;
  while (count) {
    Span group{oldest, 1};
    while (group.count < count && order_[group.last()].newer == group.end()) ++group.count;
    oldest = order_[group.last()].newer;
    count -= group.count;
    take_out(group);
  }
  counters_.oldest = oldest;
  log.set(oldest ? order_[oldest].older : counters_.newest, 0);
}

// For live items that the order no longer lists. Freeing changes only what is derived, and nothing
// is taken before the transaction ends, so it can still be rolled back.
void Index::take_out(Span group) {
  u32 any_pins = 0;
  for (u32 slot = group.first; slot < group.end(); ++slot) any_pins |= items_[slot].pins;
  live.remove(group, log);
  counters_.size -= group.count;
  selectors.remove(group);
  if (derived_.foreign || memory.by_draws_left) count_items(group, -1);
  if (!any_pins) {
    episodes.remove_live(group, kFree);
    free_slots(group);
    return;
  }
  episodes.remove_live(group, kDetached);
  detached.add(group);
  for (u32 slot = group.first; slot < group.end(); ++slot) {
    if (items_[slot].pins == 0) free_detached({slot, 1});
  }
}

void Index::free_slots(Span group) {
  key_map.remove(group);
  if (memory.runs) {
    for (u32 slot = group.first; slot < group.end(); ++slot) {
      if (memory.runs[slot].length) chunks.drop_run(memory.runs[slot]);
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
  free_slots(group);
}

void Index::unpin(const Lease& lease, u64 entries) {
  Item* const items = items_;
  if (detached.size() == 0) {
    for_each_bit(entries, [&](u32 entry) { --items[lease.slots[entry]].pins; });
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
  const bool swept = leases.sweep(client, [this](const Lease& lease, u64 entries) {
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
      counters_.refunded += limiter.refunds(counters_, items_[slot]);
      remove(slot);
      ++counters_.deleted;
      selectors.end_epoch_if_done();
    }
    transaction.commit();
    blobs.release_queued();
  }
  return counters_.deleted - deleted_before;
}

}  // namespace shmreplay
