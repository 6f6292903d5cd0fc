// How items enter.
#include "index/index.hpp"

namespace shmreplay {

Index::Index(Memory& table_memory)
    : memory(table_memory),
      header(memory.header),
      log(header.undo, memory.control().data(), memory.arena_data().data()),
      limiter(memory),
      allocator(memory),
      live(memory.row_sets, kLive, header.derived.row_counts, header.used[kRows]),
      detached(memory.row_sets, kDetached, header.derived.row_counts, header.used[kRows]),
      pinned(memory.row_sets, kPinned, header.derived.row_counts, header.used[kRows]),
      claimed(memory.row_sets, kClaimed, header.derived.row_counts, header.used[kRows]),
      unclaimed(live, claimed),
      order(memory, log, live, unclaimed),
      selectors({memory, log, live, unclaimed, order}),
      episodes(memory, live),
      blobs(memory, log),
      chunks(memory, allocator, blobs),
      leases(memory),
      items_(memory.items),
      counters_(header.counters),
      derived_(header.derived),
      evicts_oldest_(traits_of(memory.config.remover.kind).takes_oldest) {}

void Index::fetch_shared_lines() const {
  constexpr u64 kLogBytes = 3 * kCacheLine;
  const auto* const first = reinterpret_cast<const char*>(&header.transaction);
  const auto* const log_start = reinterpret_cast<const char*>(&header.undo);
  fetch_to_write(first, static_cast<u64>(log_start - first) + kLogBytes);
  fetch_to_write(memory.spans + counters_.spans.after_gap);
  fetch_to_write(memory.spans + counters_.spans.end - 1);
  fetch_to_write(memory.leases + derived_.free_leases.head);
}

void Index::fetch_columns(u32 row) const {
  fetch_to_write(items_ + row);
  if (memory.has(kPriorityColumn)) fetch_to_write(memory.priorities + row);
  if (memory.stamps) fetch_to_write(memory.stamps + row);
  for (const Levels<HeapNode>& nodes : memory.heap_nodes) {
    if (nodes.count) fetch_to_write(nodes.level[0] + row / 64 * 8, 8 * sizeof(HeapNode));
  }
}

void Index::fetch_next_row() {
  const u32 row = evicts_oldest_ ? 0 : allocator.peek();
  if (!row) return;
  fetch_to_write(memory.row_array().address(row), std::min(header.rows.bytes, 4 * kCacheLine));
  fetch_columns(row);
}

size_t Index::room_for(size_t wanted) const {
  if (wanted == 1 || allocator.free.size() >= wanted) return wanted;
  const u64 to_collect = memory.chunks ? 0 : detached.size();
  return std::clamp<u64>(allocator.room() + to_collect, 1, wanted);
}

// How many rows stay free between a ring's newest item and its oldest. An item that is evicted
// while it is being read is then free again before its turn comes, and the ring keeps its order.
u32 Index::ring_gap() const {
  constexpr u32 kMostRows = 2048, kMostBytesBits = 20;
  const u32 row_bits = 64 - static_cast<u32>(__builtin_clzll(header.rows.bytes | 1));
  const u32 by_bytes = static_cast<u32>(u64{1} << kMostBytesBits >> row_bits);
  return std::min({memory.config.max_size / 32, kMostRows, by_bytes});
}

void Index::require_units(size_t count) {
  constexpr u32 kCollectedTogether = 64;
  const u32 gap = memory.chunks ? 0 : ring_gap();
  const u64 rows = count << header.rows.chunk_bits;
  if (!blobs.arena.empty()) {
    collect_if_due(rows, 0);  // a blob may be far larger than its row
  } else if (allocator.free.size() < count + gap) {
    collect_if_due(rows, std::min(gap, kCollectedTogether));
  } else {
    derived_.rows_since_collection += static_cast<u32>(rows);
  }
  allocator.require(count, gap);
}

void Index::hold(Span taken, Hold& hold, u32 client) {
  pinned.add(taken);
  hold.add(client, taken);
}

void Index::discard(Span taken) {
  if (!blobs.arena.empty()) blobs.release(taken);
  allocator.give(taken);
}

void Index::require_forms() {
  if (!memory.has(kFormColumn)) memory.add_column(kFormColumn, memory.forms, Form::fitting);
}

void Index::require_episodes(size_t records) {
  if (!memory.has(kEpisodeColumn)) memory.add_column(kEpisodeColumn, memory.item_episodes, u32{0});
  episodes.require(records);
}

void Index::require_to_publish(const NewItems& items) {
  const Priorities& given = items.priorities;
  if (given.values) selectors.require_column_for(given.values, given.stride ? items.count : 1);
  if (items.form != Form::fitting) require_forms();
  order.require(items.count, items.span_count);
}

// Newcomers must lead to the same table together as one by one: either they evict nothing, or the
// remover goes by an order that does not depend on what else is there. A priority that is not given
// does depend on that.
u32 Index::most_to_admit_together(const NewItems& items) const {
  const u32 most = memory.config.max_size;
  const SelectorKind remover = memory.config.remover.kind;
  const bool ranks_are_fixed = items.priorities.values || remover == SelectorKind::min_heap;
  const SelectorTraits& traits = traits_of(remover);
  const bool goes_in_order =
      evicts_oldest_ || traits.takes_newest || (traits.has_ranks && ranks_are_fixed);
  const u32 together = goes_in_order ? most : std::max<u32>(1, most - counters_.size);
  // Items that leave one by one each take room in the log.
  return std::min(together, counters_.floor ? kGroup : kMostAdmittedTogether);
}

// Makes the rows live, as the items from `first` on. Nobody can see them yet, so their own columns
// need no log.
void Index::admit(Span rows, const NewItems& items, size_t first) {
  const double highest = items.priorities.values ? 0 : selectors.default_priority();
  const Priorities priorities =
      items.priorities.values ? items.priorities.from(first) : Priorities{&highest, 0};
  order.append(counters_.next_key, rows, age_clock());
  live.add(rows, log);
  counters_.next_key += rows.count;
  counters_.size += rows.count;
  counters_.inserted += rows.count;
  if (memory.has(kFormColumn)) std::fill_n(memory.forms + rows.first, rows.count, items.form);
  if (!items.have_episodes) {
    counters_.episodes += rows.count;
    if (memory.has(kEpisodeColumn)) std::fill_n(memory.item_episodes + rows.first, rows.count, 0);
  }
  selectors.add(rows, priorities);
  if (items.form == Form::foreign || memory.by_draws_left) count_items(rows, +1);
  if (memory.versions) check_versions(rows, items, first);
}

// Newcomers join before the remover chooses, so one of them can be the one to go.
i64 Index::publish(const NewItems& items, Random& random) {
  constexpr u32 kMostSpansTogether = 64;  // each takes room in the log
  const i64 first_key = counters_.next_key;
  const Span* span = items.spans;
  u32 done = 0, done_in_span = 0;
  while (done < items.count) {
    const Transaction transaction(header);
    do {
      u32 room = std::min(most_to_admit_together(items), items.count - done);
      for (u32 spans = 0; room && spans < kMostSpansTogether; ++spans) {
        const u32 count = std::min(span->count - done_in_span, room);
        admit({span->first + done_in_span, count}, items, done);
        room -= count;
        done += count;
        done_in_span += count;
        if (done_in_span < span->count) continue;
        ++span;
        done_in_span = 0;
      }
      if (counters_.size > memory.config.max_size)
        evict(counters_.size - memory.config.max_size, random);
      selectors.settle();
    } while (done < items.count && log.has_room());
    transaction.commit();  // The insert's commit: a kill before this line undoes it.
  }
  return first_key;
}

}  // namespace shmreplay
