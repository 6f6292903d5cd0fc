// What follows the death of the lock's holder: roll back its transaction, then derive the rest
// anew from the live set and the leases.
#include "index/index.hpp"
#include "storage/rewrites.hpp"
#include "storage/transaction.hpp"

namespace shmreplay {

void Index::repair() {
  Transaction::roll_back_if_open(header, log);
  Rewrites(memory).repair();
  derived_ = {};
  live.recount();
  forget_claims();
  if (header.replacement.pending) finish_replacement();
  leases.rebuild();
  rebuild_slots();
  if (memory.runs) rebuild_chunks();
  blobs.release_strays([this](u32 row) { return row_is_in_use(row); });
  episodes.rebuild(live, detached);
  selectors.rebuild();
  rebuild_claims();
  recount_items();
  expire_afresh();
  Random random(header.transaction);
  trim_to_size(random);
}

// A slot that is neither live nor under a lease is free, whatever a dead process did with it.
void Index::rebuild_slots() {
  const auto for_each_leased = [&](auto visit_pin, auto visit_span) {
    leases.for_each([&](const Lease& lease) {
      for_each_bit(lease.held, [&](u32 entry) {
        if (holds_pins(lease)) visit_pin(lease.slots[entry]);
        if (lease.purpose == Purpose::inserting) visit_span(span_of(lease, entry));
      });
    });
  };
  const auto detach = [&](u32 slot) {
    if (!live.contains(slot) && !detached.contains(slot)) detached.add({slot, 1});
  };
  detached.clear();
  for_each_leased(detach, [](Span) {});
  slots.rebuild([&](u64 word) { return live.words()[word] | detached.words()[word]; });

  u32 reserved = 0;
  key_map.clear();
  const auto enter = [&](Span group) {
    for (u32 slot = group.first; slot < group.end(); ++slot) key_map.prefetch(items_[slot].key);
    for (u32 slot = group.first; slot < group.end(); ++slot) {
      items_[slot].pins = 0;
      reserved += items_[slot].reserved;
      if (items_[slot].key != kNoKey) key_map.add(slot);
    }
  };
  live.for_each_span(kGroup, enter);
  detached.for_each_span(kGroup, enter);
  crash_point();
  for_each_leased([&](u32 slot) { ++items_[slot].pins; },
                  [&](Span being_filled) {
                    slots.hollow.remove(being_filled);
                    reserved += being_filled.count;
                  });
  counters_.reserved = reserved;
}

void Index::rebuild_chunks() {
  chunks.forget_holders();
  const auto add_run = [&](u32 slot) {
    if (memory.runs[slot].length) chunks.add_run(memory.runs[slot]);
  };
  live.for_each(add_run);
  detached.for_each(add_run);
  leases.for_each([&](const Lease& lease) {
    if (lease.purpose != Purpose::streaming) return;
    for_each_bit(lease.held, [&](u32 entry) { chunks.hold_chain(span_of(lease, entry)); });
  });
  chunks.find_unheld();
}

bool Index::row_is_in_use(u32 row) const {
  const Allocator& owners = memory.runs ? chunks.allocator : slots;
  const u32 owner = row >> header.rows.chunk_bits;
  if (owner == 0 || owner > header.used[memory.row_owners()]) return false;
  return !owners.free.contains(owner) && !owners.hollow.contains(owner);
}

}  // namespace shmreplay
