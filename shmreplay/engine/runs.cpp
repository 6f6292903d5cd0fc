#include "engine/runs.hpp"

#include <numeric>

#include "engine/snapshot.hpp"

namespace shmreplay {

namespace {

// Under the lock.
void number_items(const Index& index, Runs& runs) {
  u32 number = 1;
  index.order.for_each([&](i64 first_key, Span rows) {
    if (number == 1 || runs.key_offsets.back() != first_key - number) {
      runs.key_offsets.push_back(first_key - number);
      runs.key_starts.push_back(number);
    }
    std::iota(&runs.item_numbers[rows.first], &runs.item_numbers[rows.end()], number);
    number += rows.count;
  });
}

// Visits the steps of the pinned item in that row, up to the next item of its run. Returns that
// item's row, or 0.
template <class Visit>
u32 walk_to_next_item(const Memory& memory, const LoadedSteps& loaded,
                      const std::vector<u32>& item_numbers, u32 row, Visit visit) {
  const ItemShape& shape = memory.config.items;
  const bool has_transitions = shape.kind == ItemKind::transitions;
  u32 steps = shape.kind == ItemKind::episodes ? memory.steps_ahead[row] + 1 : shape.length;
  for (; steps > 0; --steps) {
    const Link link = memory.links[row];
    if (has_transitions && !link.leads_on()) break;  // no step leaves a last observation
    visit(row);
    if (!link.leads_on() || link.row >= item_numbers.size()) break;
    const bool is_reached = has_transitions || steps > 1;
    if (item_numbers[link.row])
      return is_reached || adjoins(memory, loaded, row, link.row) ? u32{link.row} : 0;
    row = link.row;
  }
  return 0;
}

}  // namespace

Runs list_runs(Engine& engine, Caller& caller, u32 most_steps) {
  const Header& header = engine.header;
  Runs runs;
  Hold hold(engine.index.leases, Purpose::saving);
  LoadedSteps loaded;
  const auto take_if_prepared = [&] {
    const u32 row_limit = static_cast<u32>(header.used[kRows]) + 1;
    if (row_limit >= runs.item_numbers.size()) return false;
    engine.index.require_leases(1);
    hold.add(engine.client(), Span{0, row_limit});
    loaded = header.loaded_steps;
    runs.has_sums = header.derived.summed;
    number_items(engine.index, runs);
    return true;
  };
  do {
    caller.let_threads_run();
    runs.item_numbers.resize(header.used[kRows] + header.used[kRows] / 32 + 4096);
    runs.key_offsets.reserve(runs.item_numbers.size());  // and touched only as far as it is used
    runs.key_starts.reserve(runs.item_numbers.size());
  } while (!engine.with_lock(caller, take_if_prepared));
  caller.let_threads_run();

  const std::vector<u32>& numbers = runs.item_numbers;
  const auto walk = [&](u32 item, auto visit) {
    return walk_to_next_item(engine.memory, loaded, numbers, item, visit);
  };
  std::vector<bool> follows_another(numbers.size());
  for (u32 row = 1; row < numbers.size(); ++row) {
    if (numbers[row]) follows_another[walk(row, [](u32) {})] = true;
  }
  runs.line.reserve(numbers.size());
  for (u32 first = 1; first < numbers.size(); ++first) {
    if (!numbers[first] || follows_another[first]) continue;
    const u32 start = static_cast<u32>(runs.line.size());
    for (u32 item = first, cut = start; item;) {
      const u32 place = static_cast<u32>(runs.line.size());
      if (place >= cut) {
        runs.starts.push_back(place);
        runs.uncut_starts.push_back(start);
        cut = place + most_steps - (place - start) % most_steps;
      }
      item = walk(item, [&](u32 row) { runs.line.push_back(row); });
    }
  }
  return runs;
}

}  // namespace shmreplay
