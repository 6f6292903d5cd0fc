#include "engine/held_items.hpp"

#include "engine/sample.hpp"

namespace shmreplay {
namespace {

i64 step_id(const StepWalker& walker, u32 row) {
  const u64 serial = walker.chunks[row >> walker.bits].serial;
  return static_cast<i64>(serial << walker.bits | walker.place(row));
}

}  // namespace

std::optional<OlderItems> list_older(Engine& engine, Caller& caller, const std::vector<i64>& listed,
                                     size_t most) {
  OlderItems found;
  found.keys.reserve(most);
  found.episodes.reserve(most);
  const Memory& memory = engine.memory;
  const bool has_found_its_place = engine.with_lock(caller, [&] {
    u32 slot = memory.header.counters.newest;
    if (!listed.empty()) {
      // The links of an item that has left lead nowhere.
      u32 oldest_listed = 0;
      for (size_t i = listed.size(); i > 0 && !oldest_listed; --i)
        oldest_listed = engine.index.key_map.find(listed[i - 1]);
      if (!oldest_listed) return false;
      slot = oldest_listed == memory.header.counters.oldest ? 0 : memory.order[oldest_listed].older;
    }
    while (slot && found.keys.size() < most) {
      found.keys.push_back(memory.items[slot].key);
      found.episodes.push_back(memory.order[slot].episode);
      slot = slot == memory.header.counters.oldest ? 0 : memory.order[slot].older;
    }
    return true;
  });
  engine.between_pieces(caller);
  if (!has_found_its_place) return std::nullopt;
  return found;
}

HeldItems::HeldItems(Engine& engine, Caller& caller, const std::vector<i64>& wanted)
    : keys(wanted.size()), engine_(engine), pins_(engine.index.leases, Purpose::reading) {
  if (!engine.memory.runs) fail(Fault::value, "the table's items are not runs of steps");
  const size_t most = wanted.size();
  std::vector<double> probabilities(most), priorities(most);
  std::vector<i64> table_sizes(most);
  std::vector<i32> times_sampled(most);
  const Infos infos{keys.data(), probabilities.data(), table_sizes.data(), priorities.data(),
                    times_sampled.data()};
  look_up(engine, caller, wanted, false, infos, pins_);
  keys.resize(slots().size());
}

void HeldItems::check_places(const std::vector<i64>& places) const {
  bool fit = places.size() == slots().size();
  for (size_t i = 0; fit && i < places.size(); ++i)
    fit = 0 <= places[i] && places[i] < engine_.memory.runs[slots()[i]].length;
  if (!fit) fail(Fault::value, "each item needs a place within its run");
}

std::vector<i64> HeldItems::step_ids(const std::vector<i64>& places) const {
  check_places(places);
  const StepWalker walker(engine_.memory);
  std::vector<i64> ids(places.size());
  for (size_t i = 0; i < places.size(); ++i) {
    const u32 first = engine_.memory.runs[slots()[i]].first;
    ids[i] = step_id(walker, walker.after(first, static_cast<u32>(places[i])));
  }
  return ids;
}

void HeldItems::list_rows(const std::vector<i64>& lowest_ids, const std::vector<i64>& last_places,
                          std::vector<u32>& rows, std::vector<i64>& counts) const {
  check_places(last_places);
  if (lowest_ids.size() != slots().size()) fail(Fault::value, "each item needs an id");
  const StepWalker walker(engine_.memory);
  for (size_t i = 0; i < lowest_ids.size(); ++i) {
    const i64 lowest = lowest_ids[i];
    u32 row = engine_.memory.runs[slots()[i]].first;
    u32 left = static_cast<u32>(last_places[i]) + 1;
    // Ids are consecutive within a chunk, so the steps before the lowest go a chunk at a time.
    while (left && step_id(walker, row) < lowest) {
      const i64 in_chunk = std::min(left, walker.chunk_rows() - walker.place(row));
      const u32 skipped = static_cast<u32>(std::min(in_chunk, lowest - step_id(walker, row)));
      left -= skipped;
      if (left) row = walker.after(row, skipped);
    }
    rows.resize(rows.size() + left);
    if (left) walker.list(row, left, rows.data() + rows.size() - left);
    counts.push_back(left);
  }
}

}  // namespace shmreplay
