#include "engine/batch_rows.hpp"

#include <memory>

#include "engine/frames.hpp"
#include "engine/row_reader.hpp"

namespace shmreplay {
namespace {

constexpr size_t kListedAtOnce = 1024;        // so that the lists stay in the cache
constexpr u64 kInterleavedAtOnce = 96 << 10;  // bytes, likewise

// The columns of one source, each with the bytes of one row's part of it.
std::vector<Column> columns_from(Source source, u32 rows_an_item, Columns columns,
                                 const Origin* origins) {
  std::vector<Column> chosen;
  for (size_t leaf = 0; leaf < columns.count; ++leaf) {
    const Column& column = columns.first[leaf];
    if (origins[leaf].source == source)
      chosen.push_back({column.offset, column.bytes / rows_an_item, column.values});
  }
  return chosen;
}

Columns all_of(const std::vector<Column>& columns) { return {columns.data(), columns.size()}; }

void copy_windows(Memory& memory, const u32* slots, size_t count, Columns columns,
                  const Origin* origins) {
  const u32 length = memory.config.items.length;
  const std::vector<Column> steps = columns_from(Source::window, length, columns, origins);
  const std::vector<Column> masks = columns_from(Source::mask, length, columns, origins);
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

// Copies the observations of one moment, for some items at a time.
class ObservationCopier {
 public:
  ObservationCopier(Source single, Source stack, u32 frames, Columns columns, const Origin* origins)
      : frames_(frames), single_(columns_from(single, 1, columns, origins)) {
    for (size_t leaf = 0; leaf < columns.count; ++leaf) {
      if (origins[leaf].source != stack) continue;
      Column column = columns.first[leaf];
      column.bytes /= frames;
      const u64 stretches = origins[leaf].stretches;
      if (stretches == 1) {
        stacked_.push_back(column);
      } else {
        interleaved_.push_back({column, {frames, stretches, column.bytes / stretches}, {}});
      }
    }
  }

  // The size of one item's frames that have to be joined after they are read.
  u64 interleaved_bytes() const {
    u64 bytes = 0;
    for (const Interleaved& leaf : interleaved_) bytes += leaf.layout.stack_bytes();
    return bytes;
  }

  // `stacks` has the rows of that many items, and `newest` room for one of each.
  void copy(RowReader& reader, const u32* stacks, size_t items, size_t first, u32* newest) {
    if (!stacked_.empty()) reader.read(stacks, items * frames_, all_of(stacked_), first * frames_);
    for (Interleaved& leaf : interleaved_) copy_interleaved(reader, leaf, stacks, items, first);
    if (single_.empty()) return;
    for (size_t i = 0; frames_ > 1 && i < items; ++i) newest[i] = stacks[(i + 1) * frames_ - 1];
    reader.read(frames_ > 1 ? newest : stacks, items, all_of(single_), first);
  }

 private:
  struct Interleaved {
    Column column;
    FrameLayout layout;
    std::unique_ptr<char[]> whole_frames;  // sized at the first copy, which is the largest
  };

  void copy_interleaved(RowReader& reader, Interleaved& leaf, const u32* stacks, size_t items,
                        size_t first) const {
    const u64 bytes = leaf.layout.stack_bytes();
    if (!leaf.whole_frames) leaf.whole_frames.reset(new char[items * bytes]);
    Column frames = leaf.column;
    frames.values = leaf.whole_frames.get();
    reader.read(stacks, items * frames_, {&frames, 1});
    for (size_t i = 0; i < items; ++i)
      leaf.layout.join(frames.values + i * bytes, leaf.column.values + (first + i) * bytes);
  }

  const u32 frames_;
  const std::vector<Column> single_;
  std::vector<Column> stacked_;
  std::vector<Interleaved> interleaved_;
};

// Draws an observation for each item, from its next one to the last of its run.
void draw_futures(const Memory& memory, const u32* slots, size_t count, Random& random, u32* stacks,
                  u32* offsets) {
  const StepWalker walker(memory);
  const ItemShape& shape = memory.config.items;
  for (size_t i = 0; i < count; ++i) {
    const Run& run = memory.runs[slots[i]];
    const u32 later_steps = run.length - 1 - run.anchor;
    offsets[i] = std::min(1 + random.below(later_steps), later_steps);
    list_stack(walker, shape, run.first, run.anchor + offsets[i], stacks + i * shape.frame_stack);
  }
}

// Fills the columns that come from the items' runs, or from the draw, and not from rows.
void copy_scalars(const Memory& memory, const u32* slots, size_t count, const u32* offsets,
                  Columns columns, const Origin* origins, size_t first) {
  for (size_t leaf = 0; leaf < columns.count; ++leaf) {
    const Source source = origins[leaf].source;
    if (source < Source::reward) continue;
    char* const values = columns.first[leaf].values + first * sizeof(float);
    if (source == Source::future_offset) {
      std::memcpy(values, offsets, count * sizeof(u32));
      continue;
    }
    const auto field = source == Source::reward ? &Run::reward : &Run::bootstrap_discount;
    for (size_t i = 0; i < count; ++i) {
      const float value = memory.runs[slots[i]].*field + 0.0f;  // which makes 0.0 of -0.0
      std::memcpy(values + i * sizeof(float), &value, sizeof(float));
    }
  }
}

void copy_transitions(Memory& memory, const u32* slots, size_t count, Columns columns,
                      const Origin* origins, u64 seed) {
  const u32 frames = memory.config.items.frame_stack;
  const auto copier = [&](Source single, Source stack) {
    return ObservationCopier(single, stack, frames, columns, origins);
  };
  ObservationCopier observation = copier(Source::observation, Source::observation_stack);
  ObservationCopier next = copier(Source::next_observation, Source::next_observation_stack);
  ObservationCopier future = copier(Source::future_observation, Source::future_observation_stack);
  const std::vector<Column> action = columns_from(Source::action, 1, columns, origins);
  const u64 interleaved_bytes = observation.interleaved_bytes();
  const size_t by_bytes = kInterleavedAtOnce / (interleaved_bytes + 1);
  const size_t most = std::clamp<size_t>(std::min(kListedAtOnce / 4 / frames, by_bytes), 1, count);
  std::vector<u32> lists(most * (2 * frames + 3));
  const TransitionRows rows{&lists[0], &lists[most * frames], &lists[2 * most * frames]};
  u32* const newest_frames = rows.action + most;
  u32* const offsets = newest_frames + most;
  RowReader reader(memory);
  Random random(seed);

  for (size_t first = 0; first < count; first += most) {
    const size_t items = std::min(most, count - first);
    list_transitions(memory, slots + first, items, rows);
    observation.copy(reader, rows.observation, items, first, newest_frames);
    reader.read(rows.action, items, all_of(action), first);
    next.copy(reader, rows.next_observation, items, first, newest_frames);
    if (memory.config.items.future) {
      draw_futures(memory, slots + first, items, random, rows.observation, offsets);
      future.copy(reader, rows.observation, items, first, newest_frames);
    }
    copy_scalars(memory, slots + first, items, offsets, columns, origins, first);
    if (interleaved_bytes) reader.forget();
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

void list_stack(const StepWalker& walker, const ItemShape& shape, u32 first_row, u32 place,
                u32* rows) {
  // A stack reaches back past the run only where the run starts its episode.
  const u32 frames = shape.frame_stack, present = std::min(frames, place + 1);
  std::fill_n(rows, frames - present, shape.zero_padding ? 0 : first_row);
  walker.list(walker.after(first_row, place + 1 - present), present, rows + frames - present);
}

void list_places(const Memory& memory, const u32* slots, size_t count, const i64* places,
                 size_t width, u32* rows) {
  const StepWalker walker(memory);
  for (size_t i = 0; i < count; ++i) {
    const Run& run = memory.runs[slots[i]];
    u32 row = run.first;
    i64 reached = 0;  // the place of `row`, from which a later place is found sooner
    for (size_t at = i * width; at < (i + 1) * width; ++at) {
      const i64 place = places[at];
      if (place < 0 || place >= run.length) {
        rows[at] = place < 0 && !memory.config.items.zero_padding ? run.first : 0;
        continue;
      }
      row = place >= reached ? walker.after(row, static_cast<u32>(place - reached))
                             : walker.after(run.first, static_cast<u32>(place));
      reached = place;
      rows[at] = row;
    }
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
    const u32 next = shape.future ? std::min(run.anchor + 1, run.length - 1) : run.length - 1;
    if (frames == 1) {
      into.observation[i] = walker.after(run.first, run.anchor);
      into.next_observation[i] = walker.after(run.first, next);
    } else {
      list_stack(walker, shape, run.first, run.anchor, into.observation + i * frames);
      list_stack(walker, shape, run.first, next, into.next_observation + i * frames);
    }
    into.action[i] = walker.after(run.first, std::min(run.anchor + 1, run.length - 1));
  }
}

void copy_batch(Memory& memory, const u32* slots, size_t count, Columns columns,
                const Origin* origins, u64 seed) {
  if (count == 0) return;
  switch (memory.config.items.kind) {
    case ItemKind::plain:
      return RowReader(memory).read(slots, count, columns);
    case ItemKind::windows:
      return copy_windows(memory, slots, count, columns, origins);
    case ItemKind::transitions:
      return copy_transitions(memory, slots, count, columns, origins, seed);
    case ItemKind::episodes:
      fail(Fault::value, "episodes have no fixed size");
  }
}

}  // namespace shmreplay
