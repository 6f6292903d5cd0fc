#include "steps/returns.hpp"

#include "common/scratch.hpp"
#include "common/sequences.hpp"
#include "steps/row_reader.hpp"

namespace shmreplay {

namespace {

// Lists the rows of each step in turn, for all items. Past an item's steps they are padding.
SHMREPLAY_VECTORISED void list_rewards(const Paths::Listed listed, const u32* steps, size_t count,
                                       u32 longest, u32* __restrict rows) {
  for (u32 step = 1; step <= longest; ++step, rows += count) {
    if (listed.item_stride == 1) {
      const u32* const all = listed.own + step * listed.step_stride;
      for (size_t i = 0; i < count; ++i) rows[i] = all[i] & -u32{step <= steps[i]};
    } else {
      for (size_t i = 0; i < count; ++i) rows[i] = step <= steps[i] ? listed.row(i, step) : 0;
    }
  }
}

// Each step has that many rewards. The sums take the place of the first step's.
SHMREPLAY_VECTORISED void add_steps(float* rewards, size_t size, u32 steps, double discount) {
  for (size_t first = 0; first < size; first += kGroup) {
    const size_t count = std::min<size_t>(kGroup, size - first);
    double sums[kGroup], weight = discount;
    for (size_t i = 0; i < count; ++i) sums[i] = rewards[first + i];
    for (u32 step = 1; step < steps; ++step, weight *= discount) {
      const float* const later = rewards + step * size + first;
      for (size_t i = 0; i < count; ++i) sums[i] += weight * later[i];
    }
    for (size_t i = 0; i < count; ++i) rewards[first + i] = static_cast<float>(sums[i]);
  }
}

}  // namespace

void add_up_rewards(Memory& memory, const Paths& paths, double discount, const Column& column) {
  const size_t count = paths.count();
  u32 steps[kGroup];
  const u32 longest = paths.list_horizons(steps);
  if (memory.has(kFormColumn)) {
    for (size_t i = 0; i < count; ++i)
      steps[i] = memory.form_of(paths.listed().row(i, 0)) == Form::summed ? 1 : steps[i];
  }
  Scratch<u32, 4 * kGroup> row_room;
  Scratch<float, 12 * kGroup> reward_room;
  const size_t size = count * column.bytes / sizeof(float);
  u32* const rows = row_room.take(longest * count);
  float* const rewards = reward_room.take(longest * size);
  list_rewards(paths.listed(), steps, count, longest, rows);
  const Column aside{column.offset, column.bytes, reinterpret_cast<char*>(rewards)};
  RowReader(memory).read(rows, longest * count, {&aside, 1});
  add_steps(rewards, size, longest, discount);
  std::memcpy(column.values, rewards, size * sizeof(float));
}

void write_bootstrap_discounts(const Memory& memory, const Paths& paths, double discount,
                               char* values) {
  const auto discount_after = [=](u32 steps) {
    double weight = 1;
    for (u32 step = 0; step < steps; ++step) weight *= discount;
    return static_cast<float>(weight);
  };
  const size_t count = paths.count();
  const Paths::Listed listed = paths.listed();
  const Link* const links = memory.links;
  u32 steps[kGroup];
  const u32 longest = paths.list_horizons(steps);
  float discounts[kGroup];
  std::fill_n(discounts, count, discount_after(longest));
  for (size_t i = 0; i < count; ++i) {
    if (__builtin_expect(steps[i] == longest && !links[listed.row(i, longest - 1)].terminates, 1))
      continue;
    discounts[i] = links[listed.row(i, steps[i] - 1)].terminates ? 0 : discount_after(steps[i]);
  }
  std::memcpy(values, discounts, count * sizeof(float));
}

}  // namespace shmreplay
