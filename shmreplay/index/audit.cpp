// A check of every invariant, which trusts nothing that repair computes.
#include "index/index.hpp"
#include "index/versions.hpp"

namespace shmreplay {

std::string Index::audit_order() {
  u32 count = 0, older = 0;
  for (u32 slot = counters_.oldest; slot; slot = order_[slot].newer) {
    if (slot > header.used[kSlots] || !live.contains(slot)) return "the order lists a dead slot";
    if (order_[slot].older != older || count == counters_.size) return "the order is broken";
    older = slot;
    ++count;
  }
  return count == counters_.size && older == counters_.newest ? "" : "the order misses items";
}

std::string Index::audit_slots() {
  const u64 used = header.used[kSlots];
  std::vector<u32> pins(used + 1), fillers(used + 1);
  u64 reserved = 0, keyed = 0;
  leases.for_each([&](const Lease& lease) {
    for_each_bit(lease.held, [&](u32 entry) {
      if (holds_pins(lease)) ++pins.at(lease.slots[entry]);
      if (lease.purpose != Purpose::inserting) return;
      const Span span = span_of(lease, entry);
      for (u32 slot = span.first; slot < span.end(); ++slot) ++fillers.at(slot);
      reserved += span.count;
    });
  });
  for (u32 slot = 1; slot <= used; ++slot) {
    const u32 has_item = live.contains(slot) + detached.contains(slot);
    const u32 unused = slots.free.contains(slot) + slots.hollow.contains(slot);
    if (has_item + unused + fillers[slot] != 1) return "a slot leaked, or is in two sets";
    if (!has_item && pins[slot]) return "a slot was freed while pinned";
    if (!has_item) continue;
    const Item& item = items_[slot];
    if (item.pins != pins[slot]) return "an item miscounts its pins";
    if (detached.contains(slot) && !item.pins) return "a detached item was never freed";
    reserved += item.reserved;
    keyed += item.key != kNoKey;
  }
  if (reserved != counters_.reserved) return "wrong count of reservations";
  for (u64 bucket = 0; bucket <= header.used[kBuckets]; ++bucket) {
    for (u32 slot = memory.buckets[bucket]; slot; slot = items_[slot].chain) {
      if (keyed == 0) return "the key map lists a free slot";
      --keyed;
    }
  }
  if (keyed) return "the key map misses items";
  const bool counted = live.audit() && detached.audit() && slots.free.audit() &&
                       slots.hollow.audit() && live.size() == counters_.size;
  return counted ? "" : "wrong size";
}

std::string Index::audit_items() {
  std::vector<u32> by_draws_left(memory.most_draws_left + 1);
  const u32 most = memory.config.max_times_sampled;
  u64 foreign = 0, sampled_items = 0, samples = 0;
  for (u32 slot = live.next(1); slot; slot = live.next(slot + u64{1})) {
    const Item& item = items_[slot];
    if (key_map.find(item.key) != slot) return "a key does not lead to its item";
    if (item.key == counters_.next_key) return "a key is about to be reused";
    if (memory.runs && !memory.runs[slot].length) return "an item has no steps";
    const u32 times_sampled = memory.config.times_sampled(item);
    if (most && times_sampled >= most) return "an item should have been consumed";
    if (most > 1) ++by_draws_left[std::min(most - times_sampled, memory.most_draws_left)];
    foreign += item.form == Form::foreign;
    sampled_items += times_sampled > 0;
    samples += times_sampled;
  }
  if (foreign != derived_.foreign) return "wrong count of foreign items";
  if (sampled_items > counters_.unique_sampled || samples > counters_.sampled)
    return "samples went uncounted";
  if (most > 1 && !std::equal(by_draws_left.begin(), by_draws_left.end(), memory.by_draws_left))
    return "wrong count of draws left";
  return "";
}

std::string Index::audit_chunks() {
  std::vector<Run> runs;
  std::vector<Span> chains;
  const auto list_run = [&](u32 slot) {
    if (memory.runs[slot].length) runs.push_back(memory.runs[slot]);
  };
  live.for_each(list_run);
  detached.for_each(list_run);
  leases.for_each([&](const Lease& lease) {
    if (lease.purpose != Purpose::streaming) return;
    for_each_bit(lease.held, [&](u32 entry) { chains.push_back(span_of(lease, entry)); });
  });
  return chunks.audit(runs, chains);
}

std::string Index::audit_claims() {
  std::vector<u32> holders(header.used[kSlots] + 1);
  leases.for_each([&](const Lease& lease) {
    if (lease.purpose != Purpose::claiming) return;
    for_each_bit(lease.held, [&](u32 entry) { ++holders.at(lease.slots[entry]); });
  });
  for (u32 slot = 1; slot < holders.size(); ++slot) {
    if (holders[slot] > 1) return "an item is claimed twice";
    if (claimed.contains(slot) != (holders[slot] && live.contains(slot)))
      return "the claimed items are not those of the claims";
  }
  if (!claimed.audit() || claimed.size() != counters_.claimed)
    return "wrong count of claimed items";
  return unclaimed.audit() ? "" : "a search would pass over an unclaimed item";
}

std::string Index::audit_versions() {
  const VersionReader reader(memory);
  for (u32 slot = live.next(1); slot; slot = live.next(slot + u64{1})) {
    u64 version = kNeverExpires;
    if (items_[slot].form != Form::foreign)
      version = memory.runs ? reader.of_run(memory.runs[slot]) : reader.of_row(slot);
    if (version != memory.versions[slot]) return "an item's version is not that of its rows";
    if (version < memory.version_bounds[slot / 64]) return "expiry would pass over an item";
    const bool is_due = is_expiring() && slot >= header.expiry.next_slot;
    if (version < counters_.floor && !claimed.contains(slot) && !is_due)
      return "an item should have expired";
  }
  return "";
}

std::vector<std::string> Index::audit() {
  while (clear_up()) {
  }
  std::vector<std::string> faults;
  const auto report = [&](const std::string& fault) {
    if (!fault.empty()) faults.push_back(fault);
  };
  const auto expect = [&](bool holds, const char* fault) { report(holds ? "" : fault); };
  expect(header.transaction % 2 == 0, "a transaction is open");
  expect(!header.replacement.pending, "a load or reset is unfinished");
  expect(counters_.size <= memory.config.max_size, "the table is over its size");
  expect(counters_.inserted == counters_.size + counters_.consumed + counters_.evicted +
                                   counters_.deleted + counters_.expired,
         "items vanished unseen");
  expect(leases.audit(), "wrong list of free leases");
  expect(episodes.audit(live, detached), "wrong count of episodes");
  report(audit_slots());
  report(audit_items());
  report(audit_order());
  report(audit_claims());
  if (memory.versions) report(audit_versions());
  report(selectors.audit());
  if (memory.runs) report(audit_chunks());
  report(blobs.audit([this](u32 row) { return row_is_in_use(row); }));
  return faults;
}

}  // namespace shmreplay
