// A check of every invariant, which trusts nothing that repair computes.
#include "index/index.hpp"

namespace shmreplay {

std::string Index::audit_order() {
  u32 count = 0, older = 0;
  for (u32 slot = counters_.oldest; slot; older = slot, slot = order_[slot].newer) {
    if (slot > free_.used() || items_[slot].state != State::live)
      return "the order lists a dead slot";
    if (order_[slot].older != older || ++count > counters_.size) return "the order is broken";
  }
  return count == counters_.size && older == counters_.newest ? "" : "the order misses items";
}

std::string Index::audit_items() {
  std::vector<u32> pins(free_.used() + u64{1}), by_draws_left(memory.most_draws_left + 1);
  leases.for_each_pin([&](u32 slot) { ++pins.at(slot); });
  const u32 most = memory.config.max_times_sampled;
  u64 in_state[5] = {}, foreign = 0, sampled_items = 0, samples = 0;
  for (u32 slot = 1; slot <= free_.used(); ++slot) {
    const Item& item = items_[slot];
    ++in_state[static_cast<u8>(item.state)];
    if (item.pins != pins[slot]) return "an item miscounts its pins";
    if (item.state != State::live) {
      if ((item.state == State::free) != (item.pins == 0))
        return "a slot leaked, or was freed while pinned";
      continue;
    }
    if (key_map.find(item.key) != slot) return "a key does not lead to its item";
    if (item.key == counters_.next_key) return "a key is about to be reused";
    if (most && item.times_sampled >= most) return "an item should have been consumed";
    if (most > 1) ++by_draws_left[std::min(most - item.times_sampled, memory.most_draws_left)];
    foreign += item.form == Form::foreign;
    sampled_items += item.times_sampled > 0;
    samples += item.times_sampled;
  }
  u64 keyed = 0;
  for (u64 bucket = 0; bucket <= header.used[kBuckets]; ++bucket) {
    for (u32 slot = memory.buckets[bucket]; slot && keyed <= counters_.size;
         slot = items_[slot].chain)
      ++keyed;
  }
  const auto count = [&](State state) { return in_state[static_cast<u8>(state)]; };
  if (count(State::live) != counters_.size || keyed != counters_.size) return "wrong size";
  if (count(State::reserved) != counters_.reserved) return "wrong count of reservations";
  if (count(State::removed) != derived_.lingering) return "wrong count of removed items";
  if (foreign != derived_.foreign) return "wrong count of foreign items";
  if (sampled_items > counters_.unique_sampled || samples > counters_.sampled)
    return "samples went uncounted";
  if (most > 1 && !std::equal(by_draws_left.begin(), by_draws_left.end(), memory.by_draws_left)) {
    return "wrong count of draws left";
  }
  return "";
}

std::vector<std::string> Index::audit() {
  std::vector<std::string> faults;
  const auto report = [&](const std::string& fault) {
    if (!fault.empty()) faults.push_back(fault);
  };
  const auto expect = [&](bool holds, const char* fault) { report(holds ? "" : fault); };
  expect(header.transaction % 2 == 0 && !derived_.to_free, "an operation is unfinished");
  expect(header.replacement.phase == Replacement::Phase::none, "a load or reset is unfinished");
  expect(counters_.size <= memory.config.max_size, "the table is over its size");
  expect(counters_.inserted ==
             counters_.size + counters_.consumed + counters_.evicted + counters_.deleted,
         "items vanished unseen");
  expect(free_.audit(is_free), "wrong list of free slots");
  expect(leases.audit(), "wrong list of free leases");
  expect(episodes.audit(), "wrong count of episodes");
  report(audit_items());
  report(audit_order());
  report(selectors.audit());
  report(rows.audit());
  return faults;
}

}  // namespace shmreplay
