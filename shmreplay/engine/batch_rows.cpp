#include "engine/batch_rows.hpp"

#include "engine/row_reader.hpp"

namespace shmreplay {
namespace {

constexpr size_t kListedAtOnce = 1024;  // so that the lists stay in the cache

// The columns of one source, each with the bytes of one row's part of it.
std::vector<Column> columns_from(Source source, u32 rows_an_item, Columns columns,
                                 const Source* sources) {
  std::vector<Column> chosen;
  for (size_t leaf = 0; leaf < columns.count; ++leaf) {
    const Column& column = columns.first[leaf];
    if (sources[leaf] == source)
      chosen.push_back({column.offset, column.bytes / rows_an_item, column.values});
  }
  return chosen;
}

Columns all_of(const std::vector<Column>& columns) { return {columns.data(), columns.size()}; }

void copy_windows(Memory& memory, const u32* slots, size_t count, Columns columns,
                  const Source* sources) {
  const u32 length = memory.config.items.length;
  const std::vector<Column> steps = columns_from(Source::window, length, columns, sources);
  const std::vector<Column> masks = columns_from(Source::mask, length, columns, sources);
  const size_t most = std::clamp<size_t>(kListedAtOnce / length, 1, count);
  std::vector<u32> rows(most * length);
  RowReader reader(memory);
  for (size_t first = 0; first < count; first += most) {
    const size_t row_count = std::min(most, count - first) * length;
    list_windows(memory, slots + first, row_count / length, rows.data());
    reader.read(rows.data(), row_count, all_of(steps), first * length);
    for (const Column& mask : masks) {
      for (size_t i = 0; i < row_count; ++i) mask.values[first * length + i] = rows[i] != 0;
    }
  }
}

void copy_transitions(Memory& memory, const u32* slots, size_t count, Columns columns,
                      const Source* sources) {
  const u32 frames = memory.config.items.frame_stack;
  const auto from = [&](Source source, u32 rows_an_item) {
    return columns_from(source, rows_an_item, columns, sources);
  };
  const std::vector<Column> observation = from(Source::observation, 1);
  const std::vector<Column> observation_stack = from(Source::observation_stack, frames);
  const std::vector<Column> next = from(Source::next_observation, 1);
  const std::vector<Column> next_stack = from(Source::next_observation_stack, frames);
  const std::vector<Column> action = from(Source::action, 1);
  const size_t most = std::clamp<size_t>(kListedAtOnce / 4 / frames, 1, count);
  std::vector<u32> lists(most * (2 * frames + 2));
  const TransitionRows rows{&lists[0], &lists[most * frames], &lists[2 * most * frames]};
  u32* const newest_frames = rows.action + most;
  RowReader reader(memory);

  for (size_t first = 0; first < count; first += most) {
    const size_t items = std::min(most, count - first);
    const auto copy_observations = [&](const u32* stacks, const std::vector<Column>& stacked,
                                       const std::vector<Column>& single) {
      reader.read(stacks, items * frames, all_of(stacked), first * frames);
      for (size_t i = 0; frames > 1 && i < items; ++i)
        newest_frames[i] = stacks[(i + 1) * frames - 1];
      reader.read(frames > 1 ? newest_frames : stacks, items, all_of(single), first);
    };
    list_transitions(memory, slots + first, items, rows);
    copy_observations(rows.observation, observation_stack, observation);
    reader.read(rows.action, items, all_of(action), first);
    copy_observations(rows.next_observation, next_stack, next);
    for (size_t leaf = 0; leaf < columns.count; ++leaf) {
      if (sources[leaf] < Source::reward) continue;
      const auto field = sources[leaf] == Source::reward ? &Run::reward : &Run::bootstrap_discount;
      char* const values = columns.first[leaf].values + first * sizeof(float);
      for (size_t i = 0; i < items; ++i)
        std::memcpy(values + i * sizeof(float), &(memory.runs[slots[first + i]].*field),
                    sizeof(float));
    }
  }
}

}  // namespace

void list_rows(const Memory& memory, const u32* slots, size_t count, const u64* starts, u32* rows) {
  const StepWalker walker(memory);
  for (size_t i = 0; i < count; ++i) {
    const Run& run = memory.runs[slots[i]];
    walker.list(run.first, run.length, rows + starts[i]);
  }
}

void list_windows(const Memory& memory, const u32* slots, size_t count, u32* rows) {
  const StepWalker walker(memory);
  const u32 length = memory.config.items.length;
  for (size_t i = 0; i < count; ++i)
    fetch_ahead(memory.chunks + (memory.runs[slots[i]].first >> walker.bits));
  for (size_t i = 0; i < count; ++i, rows += length) {
    const Run& run = memory.runs[slots[i]];
    if (run.length > length) fail(Fault::value, "an item is longer than the window");
    walker.list(run.first, run.length, rows);
    std::fill(rows + run.length, rows + length, 0);
  }
}

void list_transitions(const Memory& memory, const u32* slots, size_t count,
                      const TransitionRows& into) {
  const StepWalker walker(memory);
  const ItemShape& shape = memory.config.items;
  const u32 frames = shape.frame_stack;
  for (size_t i = 0; i < count; ++i) {
    const Run& run = memory.runs[slots[i]];
    if (walker.place(run.first) + run.length > walker.chunk_rows())
      fetch_ahead(memory.chunks + (run.first >> walker.bits));
  }
  for (size_t i = 0; i < count; ++i) {
    const Run& run = memory.runs[slots[i]];
    // A stack reaches back past the run only where the run starts its episode.
    const auto list_stack = [&](u32 newest, u32* stack) {
      const u32 present = std::min(frames, newest + 1);
      std::fill_n(stack, frames - present, shape.zero_padding ? 0 : run.first);
      walker.list(walker.after(run.first, newest + 1 - present), present, stack + frames - present);
    };
    if (frames == 1) {
      into.observation[i] = walker.after(run.first, run.anchor);
      into.next_observation[i] = walker.after(run.first, run.length - 1);
    } else {
      list_stack(run.anchor, into.observation + i * frames);
      list_stack(run.length - 1, into.next_observation + i * frames);
    }
    into.action[i] = walker.after(run.first, std::min(run.anchor + 1, run.length - 1));
  }
}

void copy_batch(Memory& memory, const u32* slots, size_t count, Columns columns,
                const Source* sources) {
  if (count == 0) return;
  switch (memory.config.items.kind) {
    case ItemKind::plain:
      return RowReader(memory).read(slots, count, columns);
    case ItemKind::windows:
      return copy_windows(memory, slots, count, columns, sources);
    case ItemKind::transitions:
      return copy_transitions(memory, slots, count, columns, sources);
    case ItemKind::episodes:
      fail(Fault::value, "episodes have no fixed size");
  }
}

}  // namespace shmreplay
