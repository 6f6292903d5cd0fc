// How items are claimed, and how claims end.
//
// A claim is a set of pins whose leases have the purpose `claiming`. An item is claimed while it is
// live and such a lease lists it. So a claim begins and ends by a logged change of purpose, and one
// whose items are deleted, reset or replaced needs no attention.
#include "index/index.hpp"
#include "storage/transaction.hpp"

namespace shmreplay {
namespace {

// Calls visit(span) for the slots, in spans of items that are also neighbours in the order.
template <class Visit>
void for_each_linked_span(const Order* order, const u32* slots, size_t count, Visit visit) {
  for (size_t first = 0; first < count;) {
    Span span{slots[first], 1};
    while (first + span.count < count && slots[first + span.count] == span.end() &&
           order[span.last()].newer == span.end()) {
      ++span.count;
    }
    visit(span);
    first += span.count;
  }
}

}  // namespace

void Index::mark_claimed(Span group) {
  claimed.add(group);
  counters_.claimed += group.count;
  selectors.remove(group);
  crash_point();
}

// Lists those of a claiming lease's items that are still claimed, and returns how many they are.
size_t Index::list_claimed(const Lease& lease, u32* found) const {
  size_t count = 0;
  for_each_bit(lease.held, [&](u32 entry) {
    found[count] = lease.slots[entry];
    count += claimed.contains(lease.slots[entry]);
  });
  return count;
}

// In a transaction: lets the sampler choose that many items, and marks them as claimed.
void Index::choose_to_claim(size_t count, Random& random, u32* chosen, double* probabilities) {
  if (memory.config.sampler.kind != SelectorKind::fifo) {
    for (size_t i = 0; i < count; ++i) {
      if (i) chosen[i] = selectors.choose(kSampler, random, probabilities[i]);
      mark_claimed({chosen[i], 1});
      selectors.end_epoch_if_done();
    }
    return;
  }
  for (size_t i = 1; i < count; ++i) {
    const u32 next = order_[chosen[i - 1]].newer;
    chosen[i] = claimed.contains(next) ? unclaimed.this_or_newer(next) : next;
  }
  std::fill_n(probabilities, count, 1.0);
  for_each_linked_span(order_, chosen, count, [&](Span group) { mark_claimed(group); });
}

void Index::claim(size_t count, Random& random, const Infos& infos, Pins& pins, u32 client) {
  leases.require_pins(count);
  if (derived_.foreign && count > 1) refuse_foreign_item();
  Item* const items = items_;
  for (size_t first = 0; first < count; first += kGroup) {
    const size_t group = std::min<size_t>(kGroup, count - first);
    const i64 to_choose_from = unclaimed.size();
    u32 chosen[kGroup];
    chosen[0] = selectors.choose(kSampler, random, infos.probability[first]);
    if (items[chosen[0]].form == Form::foreign) refuse_foreign_item();

    const Transaction transaction(header);
    choose_to_claim(group, random, chosen, infos.probability + first);
    log.remember_each(group, [&](size_t i) -> u32& { return items[chosen[i]].times_drawn; });
    for (size_t i = 0; i < group; ++i) {
      Item& item = items[chosen[i]];
      item.times_drawn = std::min(item.times_drawn + 1, kMostDrawsOfAnItem);
      infos.key[first + i] = item.key;
      infos.table_size[first + i] = to_choose_from - static_cast<i64>(i);
      infos.priority[first + i] = item.priority;
      infos.times_sampled[first + i] = static_cast<i32>(item.times_drawn);
    }
    const size_t earlier_leases = pins.lease_count();
    pin(pins, client, chosen, group);
    for (size_t i = earlier_leases; i < pins.lease_count(); ++i) {
      Lease& lease = memory.leases[pins.lease(i)];
      lease.thread = this_thread();
      log.set(lease.purpose, Purpose::claiming);
    }
    transaction.commit();  // The claim's commit: a kill before this line leaves mere pins.
  }
}

size_t Index::commit_claim(const Pins& pins, size_t& leases_done) {
  const u64 consumed_before = counters_.consumed;
  const size_t end = std::min(pins.lease_count(), leases_done + kLeasesCommittedAtOnce);
  const Transaction transaction(header);
  for (; leases_done < end; ++leases_done) {
    Lease& lease = memory.leases[pins.lease(leases_done)];
    if (lease.purpose != Purpose::claiming) continue;
    u32 found[Lease::kPins];
    const size_t count = list_claimed(lease, found);
    for_each_linked_span(order_, found, count, [&](Span group) { remove(group); });
    log.set(lease.purpose, Purpose::reading);
    counters_.sampled += count;
    counters_.unique_sampled += count;
    counters_.consumed += count;
  }
  transaction.commit();  // A kill before this line leaves the claim to be abandoned.
  return counters_.consumed - consumed_before;
}

void Index::abandon_claim(Lease& lease) {
  u32 found[Lease::kPins];
  const size_t count = list_claimed(lease, found);
  const Transaction transaction(header);
  for (size_t i = 0; i < count; ++i) {
    const u32 slot = found[i];
    if (is_below_floor(slot)) {
      remove_expired(slot);
      continue;
    }
    claimed.remove({slot, 1});
    --counters_.claimed;
    selectors.put_back(slot);
  }
  unclaimed.forget_runs();
  selectors.end_epoch_if_done();
  counters_.abandoned += count;
  log.set(lease.purpose, Purpose::reading);
  transaction.commit();  // A kill before this line leaves it to the next sweep.
}

void Index::abandon_all_claims() {
  for (u32 lease = 1; lease <= header.used[kLeases] && counters_.claimed; ++lease) {
    Lease& record = memory.leases[lease];
    if (record.held && record.purpose == Purpose::claiming) abandon_claim(record);
  }
}

void Index::forget_claims() {
  claimed.clear();
  unclaimed.forget_runs();
  counters_.claimed = 0;
}

// For repair, once the selectors have every live item.
void Index::rebuild_claims() {
  leases.for_each([&](const Lease& lease) {
    if (lease.purpose != Purpose::claiming) return;
    for_each_bit(lease.held, [&](u32 entry) {
      if (live.contains(lease.slots[entry])) mark_claimed({lease.slots[entry], 1});
    });
  });
}

u32 Index::count_claimed(const Lease& lease) const {
  if (lease.purpose != Purpose::claiming || header.dismantled) return 0;
  const u64 last_slot = memory.used_and_exposed(kSlots);
  u32 count = 0;
  for_each_bit(lease.held & ~lease.released, [&](u32 entry) {
    const u32 slot = lease.slots[entry];
    count += slot <= last_slot && claimed.contains(slot);
  });
  return count;
}

}  // namespace shmreplay
