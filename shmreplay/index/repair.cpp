// What follows the death of the lock's holder: roll back its transaction, then derive the rest anew
// from the sets of rows, the spans and the leases.
#include "index/index.hpp"
#include "storage/rewrites.hpp"

namespace shmreplay {

void Index::repair() {
  Transaction::roll_back_if_open(header, log);
  Rewrites(memory).repair();
  derived_ = {};
  live.recount();
  // A row enters one of these sets before it leaves another, so none that is in use is missing.
  detached.assign([&](u64 word) {
    return (detached.words()[word] | pinned.words()[word]) & ~live.words()[word];
  });
  pinned.clear();
  leases.rebuild();
  if (header.replacement.pending) finish_replacement();
  rebuild_units();
  blobs.release_strays([this](u32 row) { return row_is_in_use(row); });
  find_pinned();

  counters_.reserved = 0;
  leases.for_each([&](const Lease& lease) {
    if (lease.purpose == Purpose::inserting)
      counters_.reserved += static_cast<u32>(Leases::count_rows(lease, lease.held));
  });
  Random random(header.transaction);
  rebuild_from_live(random);
}

// A unit that nothing needs is free, whatever a dead process did with it.
void Index::rebuild_units() {
  const auto counted = [&](u64 word) {
    return live.words()[word] | detached.words()[word] | pinned.words()[word];
  };
  if (!memory.chunks) return allocator.rebuild(counted);
  chunks.forget_counts();
  chunks.far.assign([&](u64 word) { return chunks.far.words()[word] & counted(word); });
  for (const EntrySet* const set : {&live, &detached, &pinned})
    set->for_each_span(~u32{0}, [&](Span rows) { chunks.count_items(rows); });
  chunks.rebuild();
}

// Also follows a replacement, which can bring more items than the table holds, for its remover to
// choose from.
void Index::rebuild_from_live(Random& random) {
  claimed.clear();
  counters_.claimed = 0;
  order.forget_claimed_spans();
  order.rebuild();
  episodes.rebuild();
  selectors.rebuild();
  rebuild_claims();

  derived_.foreign = derived_.summed = 0;
  if (memory.by_draws_left) std::fill_n(memory.by_draws_left, memory.most_draws_left + 1, 0);
  if (memory.by_draws_left || memory.has(kFormColumn))
    live.for_each_span(~u32{0}, [&](Span rows) { count_items(rows, +1); });
  expire_afresh();

  do {
    const Transaction transaction(header);
    while (counters_.size > memory.config.max_size && log.has_room()) evict(1, random);
    selectors.settle();
    transaction.commit();
  } while (counters_.size > memory.config.max_size);
}

bool Index::row_is_in_use(u32 row) const {
  const u32 unit = row >> header.rows.chunk_bits;
  if (unit == 0 || unit > header.used[memory.units()]) return false;
  return !allocator.free.contains(unit) && !allocator.hollow.contains(unit);
}

}  // namespace shmreplay
