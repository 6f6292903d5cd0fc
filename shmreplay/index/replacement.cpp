// How a reset or a load swaps all of a table's items at once.
#include "index/index.hpp"
#include "storage/transaction.hpp"

namespace shmreplay {

void Index::replace_contents(const NewContents& contents, Random& random) {
  Replacement& replacement = header.replacement;
  replacement.counters = contents.counters;
  replacement.signature_bytes = contents.signature_bytes;
  order_stores();
  replacement.pending = 1;  // The commit: after a kill, repair does the rest.
  order_stores();

  detached.assign([&](u64 word) { return detached.words()[word] | live.words()[word]; });
  live.clear();
  if (counters_.claimed) forget_claims();
  for (const Span span : contents.slots) {
    detached.remove(span);
    live.add(span);
  }
  episodes.replace_live(contents.episode_records);
  switch_counters();
  derived_.next_to_free = 1;
  selectors.rebuild(contents.slots, contents.priorities);
  derived_.foreign = 0;
  if (contents.has_foreign_items || memory.by_draws_left) recount_items();
  expire_afresh();
  trim_to_size(random);
}

// For repair. The live set may be in any state between the old one and the new.
void Index::finish_replacement() {
  live.clear();
  for (u32 slot = header.replacement.counters.oldest; slot; slot = order_[slot].newer)
    live.add({slot, 1});
  switch_counters();
}

void Index::switch_counters() {
  Replacement& replacement = header.replacement;
  if (replacement.signature_bytes) header.signature_bytes = replacement.signature_bytes;
  header.finished = 0;
  header.cramped = false;
  ++header.replacements;
  const Transaction transaction(header);
  const Counters old = std::exchange(counters_, replacement.counters);
  counters_.reserved = old.reserved;
  counters_.next_key = old.next_key;
  log.set(replacement.pending, 0);
  transaction.commit();
}

void Index::recount_items() {
  derived_.foreign = 0;
  if (memory.by_draws_left) std::fill_n(memory.by_draws_left, memory.most_draws_left + 1, 0);
  live.for_each_span(kGroup, [&](Span group) { count_items(group, +1); });
}

// A load can bring more items than the table holds, for its remover to choose from.
void Index::trim_to_size(Random& random) {
  do {
    const Transaction transaction(header);
    while (counters_.size > memory.config.max_size && log.has_room()) evict(1, random);
    selectors.end_epoch_if_done();
    transaction.commit();
    blobs.release_queued();
  } while (counters_.size > memory.config.max_size);
}

bool Index::free_replaced() {
  constexpr u32 kSlotsAtOnce = 16 * kGroup;
  u32& next = derived_.next_to_free;
  for (u32 seen = 0; next && seen < kSlotsAtOnce;) {
    next = detached.next(next);
    if (!next) break;
    const u32 most = detached.consecutive(next, kGroup);
    Span unpinned{next, 0};
    while (unpinned.count < most && items_[unpinned.end()].pins == 0) ++unpinned.count;
    if (unpinned.count) free_detached(unpinned);
    const u32 passed = std::max<u32>(1, unpinned.count);
    next += passed;
    seen += passed;
  }
  blobs.release_queued();
  return next != 0;
}

}  // namespace shmreplay
