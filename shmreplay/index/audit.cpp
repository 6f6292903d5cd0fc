// A check of every invariant, which trusts nothing that repair computes.
#include "index/index.hpp"
#include "index/versions.hpp"
#include "storage/earlier_steps.hpp"

namespace shmreplay {

std::string Index::audit_rows() {
  u64 reserved = 0;
  leases.for_each([&](const Lease& lease) {
    if (lease.purpose == Purpose::inserting) reserved += Leases::count_rows(lease, lease.held);
  });
  if (reserved != counters_.reserved) return "wrong count of reservations";

  for (u32 row = 1; row <= header.used[kRows]; ++row) {
    const int sets = live.contains(row) + detached.contains(row) + pinned.contains(row);
    if (sets > 1) return "a row is in two sets";
    if (memory.chunks) continue;
    if (sets + allocator.free.contains(row) + allocator.hollow.contains(row) != 1)
      return "a row leaked, or is free and in use";
  }
  bool is_freed_while_held = false;
  leases.for_each([&](const Lease& lease) {
    if (lease.purpose == Purpose::saving || lease.purpose == Purpose::streaming) return;
    for_each_bit(lease.unreleased(), [&](u32 entry) {
      const Span rows = lease.entries[entry];
      for (u32 row = rows.first; row < rows.end(); ++row)
        is_freed_while_held |= !row_is_in_use(row);
    });
  });
  if (is_freed_while_held) return "a row was freed while it was held";
  const bool counted = live.audit() && detached.audit() && pinned.audit() &&
                       allocator.free.audit() && allocator.hollow.audit();
  return counted && live.size() == counters_.size ? "" : "wrong size";
}

std::string Index::audit_items() {
  std::vector<u32> by_draws_left(memory.most_draws_left + 1);
  const u32 most = memory.config.max_times_sampled;
  u64 foreign = 0, summed = 0, sampled_items = 0, samples = 0;
  if (order.find(counters_.next_key)) return "a key is about to be reused";
  for (u32 row = live.next(1); row; row = live.next(row + u64{1})) {
    if (order.find(order.key_of(row)) != row) return "a key does not lead to its item";
    const u32 times_sampled = memory.config.times_sampled(items_[row]);
    if (most && times_sampled >= most) return "an item should have been consumed";
    if (most > 1) ++by_draws_left[std::min(most - times_sampled, memory.most_draws_left)];
    foreign += memory.form_of(row) == Form::foreign;
    summed += memory.form_of(row) == Form::summed;
    sampled_items += times_sampled > 0;
    samples += times_sampled;
  }
  if (foreign != derived_.foreign) return "wrong count of foreign items";
  if (summed != derived_.summed) return "wrong count of summed items";
  if (sampled_items > counters_.unique_sampled || samples > counters_.sampled)
    return "samples went uncounted";
  if (most > 1 && !std::equal(by_draws_left.begin(), by_draws_left.end(), memory.by_draws_left))
    return "wrong count of draws left";
  return "";
}

// Follows each live item's links as a read would, but where they have been followed far enough.
std::string Index::audit_chunks() {
  std::vector<u32> items(header.used[kChunks] + 1), seen_ahead(header.used[kRows] + 1);
  for (const EntrySet* const set : {&live, &detached, &pinned})
    set->for_each([&](u32 row) { ++items.at(chunks.of_row(row)); });
  chunks.for_each_far_step(all_rows(), [&](u32 row) { ++items.at(chunks.of_row(row)); });
  if (std::string fault = chunks.audit(items); !fault.empty()) return fault;

  const ItemShape& shape = memory.config.items;
  const auto is_covered = [&](u32 row, Direction direction) {
    return row_is_in_use(row) && memory.chunks[chunks.of_row(row)].cover[direction];
  };
  for (u32 item = live.next(1); item; item = live.next(item + u64{1})) {
    if (shape.kind == ItemKind::transitions && !memory.links[item].leads_on())
      return "a transition has no step";
    u32 ahead = memory.steps_ahead ? memory.steps_ahead[item] : shape.most_steps_ahead();
    for (u32 row = item; ahead > seen_ahead[row] && memory.links[row].leads_on(); --ahead) {
      seen_ahead[row] = ahead;
      row = memory.links[row].row;
      if (!is_covered(row, kForward)) return "an item has steps that it does not hold";
    }
    const u32 oldest = shape.reaches_back() ? oldest_row(memory, item, shape.before) : item;
    for (u32 row = item; row != oldest;) {
      row = memory.previous[row];
      if (!is_covered(row, kBackward)) return "an item has earlier rows that it does not hold";
    }
  }
  return "";
}

std::string Index::audit_claims() {
  std::vector<u32> holders(header.used[kRows] + 1);
  leases.for_each([&](const Lease& lease) {
    if (lease.purpose != Purpose::claiming) return;
    for_each_bit(lease.held, [&](u32 entry) { ++holders.at(lease.entries[entry].first); });
  });
  for (u32 row = 1; row < holders.size(); ++row) {
    if (holders[row] > 1) return "an item is claimed twice";
    if (claimed.contains(row) != (holders[row] && live.contains(row)))
      return "the claimed items are not those of the claims";
  }
  const bool counted = claimed.audit() && claimed.size() == counters_.claimed;
  return counted ? "" : "wrong count of claimed items";
}

std::string Index::audit_versions() {
  for (u32 row = live.next(1); row; row = live.next(row + u64{1})) {
    const u64 version = memory.versions[row];
    const bool is_own = memory.chunks || memory.form_of(row) == Form::foreign ||
                        version == rank_of_row(memory, row);
    if (!is_own) return "an item's version is not that of its row";
    if (version < memory.version_bounds[row / 64]) return "expiry would pass over an item";
    const bool is_due = is_expiring() && row >= header.expiry.next_row;
    if (version < counters_.floor && !claimed.contains(row) && !is_due)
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
  expect(leases.audit(), "wrong lists of leases");
  expect(episodes.audit(), "wrong count of episodes");
  report(audit_rows());
  report(order.audit());
  report(audit_items());
  report(audit_claims());
  if (memory.versions) report(audit_versions());
  report(selectors.audit());
  if (memory.chunks) report(audit_chunks());
  report(blobs.audit([this](u32 row) { return row_is_in_use(row); }));
  return faults;
}

}  // namespace shmreplay
