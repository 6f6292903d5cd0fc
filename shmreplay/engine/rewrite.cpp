#include "engine/rewrite.hpp"

#include "storage/rewrites.hpp"

namespace shmreplay {
namespace {

// What one hold of the lock writes, unless a single step is larger.
constexpr u64 kRewrittenBytesAtOnce = 1 << 20;
constexpr u64 kRewrittenStepsAtOnce = 8 * kGroup;

void check_columns(Engine& engine, Columns columns) {
  for (const Column& column : columns) {
    if (column.bytes && !Rewrites(engine.memory).is_mutable(column))
      fail(Fault::value, "a leaf that is not mutable cannot be updated");
  }
}

void check_steps(const StepValues& values, size_t i, u64 length, const char* item) {
  const i64 start = values.starts[i], count = values.bounds[i + 1] - values.bounds[i];
  if (start < 0) fail(Fault::value, "start must not be negative, and is ", start);
  if (static_cast<u64>(start) + static_cast<u64>(count) <= length) return;
  fail(Fault::value, "key ", values.keys[i], " is given ", counted(static_cast<u64>(count), "step"),
       " from step ", start, " on, and ", item, " has only ", counted(length, "step"),
       "; give fewer steps, or a lower start");
}

// An episode's length is known only to the table, and never changes.
void check_episodes(Engine& engine, Caller& caller, const StepValues& values) {
  size_t done = 0;
  engine.in_pieces(caller, [&] {
    const size_t end = std::min<size_t>(values.keys.size(), done + kRewrittenStepsAtOnce);
    for (; done < end; ++done) {
      const u32 slot = engine.index.key_map.find(values.keys[done]);
      if (slot) check_steps(values, done, engine.memory.runs[slot].length, "its episode");
    }
    return done < values.keys.size();
  });
}

// Goes through the keys and their steps, a piece at each hold of the lock.
class Rewriter {
 public:
  Rewriter(Engine& engine, const StepValues& values) : engine_(engine), values_(values) {
    u64 step_bytes = 1;
    for (const Column& column : values.columns) step_bytes += column.bytes;
    steps_at_once_ = std::clamp<u64>(kRewrittenBytesAtOnce / step_bytes, 1, kRewrittenStepsAtOnce);
  }

  // Under the lock. True while there is more to do.
  bool write_piece() {
    u32 slots[kGroup];
    u64 allowance = steps_at_once_;
    while (allowance && key_ < values_.keys.size()) {
      const size_t count = std::min<u64>({kGroup, allowance, values_.keys.size() - key_});
      engine_.index.key_map.find(values_.keys.data() + key_, count, slots);
      for (size_t i = 0; i < count; ++i) fetch_first_step(slots[i]);
      for (size_t i = 0; i < count && allowance; ++i) allowance -= write_item(slots[i], allowance);
    }
    return key_ < values_.keys.size();
  }

  size_t live = 0;

 private:
  void fetch_first_step(u32 slot) const {
    Memory& memory = engine_.memory;
    if (!slot || values_.columns.count == 0) return;
    if (memory.runs) return fetch_ahead(memory.runs + slot);
    fetch_to_write(memory.row_array().address(slot) + values_.columns.first->offset);
  }

  // The row of an item's first step, and how many it has. A transition's step has its action.
  Run steps_of(u32 slot) const {
    const Memory& memory = engine_.memory;
    Run steps{};
    steps.first = memory.runs ? memory.runs[slot].first : slot;
    steps.length = memory.runs ? memory.runs[slot].length : 1;
    if (memory.config.items.kind == ItemKind::transitions) {
      steps.first = StepWalker(memory).after(steps.first, memory.runs[slot].anchor + 1);
      steps.length = 1;
    }
    return steps;
  }

  // Writes steps of the current key, and moves on if they were its last. Returns the work done.
  u64 write_item(u32 slot, u64 most_steps) {
    // A foreign item has none of the signature's leaves.
    if (!slot || engine_.memory.items[slot].form == Form::foreign) return next_key(1);
    const StepWalker walker(engine_.memory);
    const Run steps = steps_of(slot);
    const u64 start = static_cast<u64>(values_.starts[key_]);
    const u64 given = static_cast<u64>(values_.bounds[key_ + 1] - values_.bounds[key_]);
    const u64 present = std::min(given, steps.length - std::min<u64>(start, steps.length));
    const u64 end = std::min(present, steps_done_ + most_steps);
    const u64 work = std::max<u64>(1, end - std::min(end, steps_done_));
    if (steps_done_ == 0) ++live;

    // A load may have put the same key's steps in other rows since the last piece.
    bool follows_last_row = steps_done_ && replacements_ == engine_.header.replacements;
    replacements_ = engine_.header.replacements;
    for (; steps_done_ < end; ++steps_done_) {
      const u32 distance = static_cast<u32>(start + steps_done_);
      row_ = follows_last_row ? walker.after(row_) : walker.after(steps.first, distance);
      follows_last_row = true;
      const size_t value = static_cast<size_t>(values_.bounds[key_]) + steps_done_;
      Rewrites(engine_.memory).write(row_, values_.columns, value);
    }
    return steps_done_ >= present ? next_key(work) : work;
  }

  u64 next_key(u64 work) {
    ++key_;
    steps_done_ = 0;
    return work;
  }

  Engine& engine_;
  const StepValues& values_;
  u64 steps_at_once_;
  size_t key_ = 0;
  u64 steps_done_ = 0;  // of that key
  u32 row_ = 0;         // of the last of those
  u64 replacements_ = 0;
};

}  // namespace

size_t rewrite(Engine& engine, Caller& caller, const StepValues& values) {
  const ItemShape& shape = engine.memory.config.items;
  check_columns(engine, values.columns);
  for (size_t i = 0; i < values.keys.size(); ++i) {
    if (shape.kind == ItemKind::windows) {
      check_steps(values, i, shape.length, "a window");
    } else {
      check_steps(values, i, shape.kind == ItemKind::episodes ? ~u64{0} : 1, "an item");
    }
  }
  if (shape.kind == ItemKind::episodes) check_episodes(engine, caller, values);

  const Rewrites rewrites(engine.memory);
  if (!rewrites.allocate_journal()) {
    fail(Fault::out_of_space, "table '", engine.name, "' needs ", engine.header.rows.mutable_bytes,
         " bytes for its first update, and /dev/shm has ", engine.memory.control().free_bytes(),
         " bytes free; enlarge it (docker run --shm-size) or run `shmreplay clean`");
  }
  Rewriter rewriter(engine, values);
  while (true) {
    rewrites.yield_to_readers();
    if (!engine.with_lock(caller, [&] { return rewriter.write_piece(); })) return rewriter.live;
    engine.between_pieces(caller);
  }
}

}  // namespace shmreplay
