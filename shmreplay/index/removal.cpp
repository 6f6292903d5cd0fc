// How items change and leave.
#include "index/index.hpp"

namespace shmreplay {

void Index::count_items(Span rows, int change) {
  for (u32 row = rows.first; row < rows.end(); ++row) {
    if (memory.form_of(row) == Form::foreign) derived_.foreign += static_cast<u32>(change);
    if (memory.form_of(row) == Form::summed) derived_.summed += static_cast<u32>(change);
    if (!memory.by_draws_left) continue;
    const u32 left = memory.config.max_times_sampled - items_[row].times_drawn;
    memory.by_draws_left[std::min(left, memory.most_draws_left)] += static_cast<u32>(change);
  }
}

void Index::evict(u32 count, Random& random) {
  for (u32 left = count; left;) {
    if (evicts_oldest_ && !counters_.claimed) {
      const Span rows = order.oldest(left);
      remove(rows);
      left -= rows.count;
    } else {
      u32 rows[kGroup];
      const size_t chosen =
          selectors.remover->choose_to_remove(random, std::min(left, kGroup), rows);
      if (chosen > 1) order.fetch_spans_of(rows, chosen);
      remove_each(rows, chosen);
      left -= static_cast<u32>(chosen);
    }
  }
  counters_.evicted += count;
  counters_.refunded += limiter.refunded_evictions(counters_, count);
}

// The rows keep their bytes until they are collected, so this can be rolled back.
void Index::remove(Span rows) {
  detached.add(rows);
  order_stores();  // a row that is in neither set is free after a repair
  live.remove(rows, log);
  order.note_removal(rows);
  episodes.remove(rows);
  counters_.size -= rows.count;
  if (counters_.claimed && claimed.contains(rows.first)) {
    claimed.remove(rows);
    counters_.claimed -= rows.count;
  } else {
    selectors.remove(rows);
  }
  if (derived_.foreign || derived_.summed || memory.by_draws_left) count_items(rows, -1);
}

void Index::remove_each(const u32* rows, size_t count) {
  for (size_t done = 0; done < count;) {
    const Span span = order.leading_span(rows + done, count - done);
    remove(span);
    done += span.count;
  }
}

size_t Index::update(const i64* keys, const double* priorities, size_t count) {
  size_t updated = 0;
  for (size_t first = 0; first < count; first += kGroup) {
    const size_t group = std::min<size_t>(kGroup, count - first);
    u32 found[kGroup];
    double values[kGroup];
    order.find(keys + first, group, found);
    size_t live_keys = 0;
    for (size_t i = 0; i < group; ++i) {
      const u32 row = found[i];
      found[live_keys] = row;
      values[live_keys] = priorities[first + i];
      live_keys += row != 0;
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
    order.find(keys + first, group, found);
    const Transaction transaction(header);
    for (size_t i = 0; i < group; ++i) {
      const u32 row = found[i];
      if (!live.contains(row)) continue;  // the key is dead, or has come twice
      counters_.refunded += limiter.refunds(counters_, memory.config.times_sampled(items_[row]));
      remove({row, 1});
      ++counters_.deleted;
      selectors.settle();
    }
    transaction.commit();
  }
  const u64 deleted = counters_.deleted - deleted_before;
  if (deleted) collect_if_due(deleted, 0);
  return deleted;
}

}  // namespace shmreplay
