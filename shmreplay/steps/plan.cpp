#include "steps/plan.hpp"

#include <cmath>
#include <memory>

#include "common/random.hpp"
#include "common/scratch.hpp"
#include "steps/later_steps.hpp"
#include "steps/paths.hpp"
#include "steps/returns.hpp"
#include "steps/row_reader.hpp"
#include "storage/rewrites.hpp"

namespace shmreplay {

namespace {

constexpr size_t kListedAtOnce = 4096;        // rows, so that the lists stay in the cache
constexpr u64 kInterleavedAtOnce = 64 << 10;  // bytes, likewise

[[noreturn]] void refuse_single_rewards() {
  fail(
      Fault::value,
      "the table has items from an older checkpoint, which kept only the sums of their rewards, so "
      "it cannot give single rewards, or sums under another n_step or discount; read 'reward' as "
      "the table was declared until those items have left");
}

// Makes that many stacks, a few at a time. fetch(first, some, frames) gives those stacks' frames.
template <class Fetch>
void join_stacks(const FrameLayout& layout, char* stacks, size_t count, const Fetch& fetch) {
  const u64 bytes = layout.stack_bytes();
  share_work(count, 2 * time_to_copy(count, bytes), [&](size_t begin, size_t end) {
    const size_t most = std::min(end - begin, 1 + kInterleavedAtOnce / (bytes + 1));
    const std::unique_ptr<char[]> frames(new char[most * bytes]);
    for (size_t first = begin; first < end; first += most) {
      const size_t some = std::min(most, end - first);
      fetch(first, some, frames.get());
      for (size_t i = 0; i < some; ++i)
        layout.join(frames.get() + i * bytes, stacks + (first + i) * bytes);
    }
  });
}

// Reads a batch, some items at a time.
class BatchReader {
 public:
  BatchReader(Memory& memory, const Plan& plan, Columns columns, const u32* items, size_t count,
              u64 seed)
      : memory_(memory),
        plan_(plan),
        columns_(columns),
        paths_(memory, plan, items, count),
        reader_(memory),
        rewrites_(memory),
        reads_mutable_apart_(memory.header.rows.mutable_bytes && reads_mutable_apart()),
        seed_(seed) {
    u64 widest = 1;
    for (const Selection& selection : plan.selections) widest = std::max(widest, selection.rows());
    const u64 fitting = kListedAtOnce / std::max(widest, paths_.width());
    most_items = std::clamp<size_t>(fitting, 1, std::min<size_t>(count, kGroup));
    lists_ = list_room_.take(most_items * (paths_.width() + widest + plan.goals.size()));
    room_ = lists_ + most_items * paths_.width();
    goal_offsets_ = room_ + most_items * widest;
    leaves_.reserve(columns.count);
  }

  void read(const u32* items, size_t count, size_t first) {
    items_ = items;
    count_ = count;
    paths_.follow(items, count, lists_);
    for (u32 goal = 0; goal < plan_.goals.size(); ++goal) draw_goals(goal, first);
    const u64 sequence = reads_mutable_apart_ ? rewrites_.sequence() : 0;
    read_selections(first, false);
    if (reads_mutable_apart_ && rewrites_.sequence() != sequence)
      read_mutable_again(items, count, first);
  }

  // Decoded frames stay whole until the batch has been read, for the reader to copy from.
  void finish() {
    for (const Unjoined& each : unjoined_) join_in_place(each.layout, each.stacks, each.count);
  }

  size_t most_items;

 private:
  u32* offsets_of(u32 goal) const { return goal_offsets_ + goal * most_items + place_in_group_; }

  static bool is_plain_copy(const Output& output) {
    return output.reading == Reading::leaf && output.strips == 1;
  }

  bool is_mutable(size_t output) const {
    const Reading reading = plan_.outputs[output].reading;
    return (reading == Reading::leaf || reading == Reading::discounted_sum) &&
           rewrites_.is_mutable(columns_.first[output]);
  }

  // Whether an update could come between two reads of one step's mutable leaves.
  bool reads_mutable_apart() const {
    const Output* earlier = nullptr;
    for (size_t i = 0; i < columns_.count; ++i) {
      if (!is_mutable(i)) continue;
      const Output& output = plan_.outputs[i];
      if (earlier && (output.selection != earlier->selection || !is_plain_copy(output) ||
                      !is_plain_copy(*earlier)))
        return true;
      earlier = &output;
    }
    return false;
  }

  // Item by item, so that each read is short enough to fit between two updates.
  void read_mutable_again(const u32* items, size_t count, size_t first) {
    count_ = 1;
    for (place_in_group_ = 0; place_in_group_ < count; ++place_in_group_) {
      items_ = items + place_in_group_;
      paths_.follow(items_, 1, lists_);
      rewrites_.insist([&] {
        const u64 sequence = rewrites_.sequence();
        read_selections(first + place_in_group_, true);
        return rewrites_.sequence() == sequence;
      });
    }
    place_in_group_ = 0;
  }

  void read_selections(size_t first, bool only_mutable) {
    for (u32 number = 0; number < plan_.selections.size(); ++number) {
      select(plan_.selections[number]);
      read_selection(number, first, only_mutable);
    }
  }

  // Once for all selections, since a goal's stacked leaves and its others must be of one step.
  // Each place in the batch has its own numbers, so it does not matter who reads which part.
  void draw_goals(u32 goal, size_t first) {
    const double discount = plan_.goals[goal];
    const double scale = discount > 0 && discount < 1 ? 1 / std::log(discount) : 0;
    u32* const offsets = offsets_of(goal);
    for (size_t i = 0; i < count_; ++i) fetch_ahead(memory_.steps_ahead + items_[i]);
    for (size_t i = 0; i < count_; ++i) {
      fetch_ahead(memory_.jumps + items_[i]);
      fetch_ahead(memory_.links + items_[i]);
      const u32 left = memory_.steps_ahead[items_[i]];
      Random random(seed_ + (first + i) * plan_.goals.size() + goal);
      if (discount == Plan::kUniform) {
        offsets[i] = 1 + random.below(left);
      } else if (discount == 1) {
        offsets[i] = left;
      } else {
        const double passed = std::log(1 - random.fraction()) * scale;
        offsets[i] = 1 + static_cast<u32>(std::min<double>(passed, left - 1));
      }
    }
  }

  void select(const Selection& selection) {
    if (selection.origin == Origin::item) {
      rows_ = paths_.select(selection, room_);
    } else if (selection.origin == Origin::horizon) {
      rows_ = paths_.rows_at(plan_.n_step, room_);
    } else {
      u32 steps[kGroup];
      std::copy_n(offsets_of(selection.goal), count_, steps);
      std::copy_n(items_, count_, room_);
      move_on(memory_, room_, steps, count_);
      rows_ = room_;
    }
    if (selection.frames > 1) add_frames(count_ * selection.offsets.size(), selection.frames);
  }

  // Makes a stack of each of that many rows. It goes backward, so it overwrites only what it has
  // read.
  void add_frames(size_t steps, u32 frames) {
    const bool zero_padding = memory_.config.items.zero_padding;
    for (size_t i = 0; i < steps; ++i) fetch_ahead(memory_.previous + rows_[i]);
    for (size_t i = steps; i-- > 0;) {
      u32* const stack = room_ + i * frames;
      u32 row = stack[frames - 1] = rows_[i];
      for (u32 frame = frames - 1; frame-- > 0;) {
        const u32 before = memory_.previous[row];
        row = stack[frame] = before || zero_padding ? before : row;
      }
    }
    rows_ = room_;
  }

  // Fills the selection's outputs. Its leaves are read together, so that an update is seen whole.
  void read_selection(u32 number, size_t first, bool only_mutable) {
    const Selection& selection = plan_.selections[number];
    const u64 rows_an_item = selection.rows();
    const auto for_each_output = [&](bool is_copied, auto visit) {
      for (size_t i = 0; i < columns_.count; ++i) {
        const Output& output = plan_.outputs[i];
        const Column& column = columns_.first[i];
        if (output.selection == number && column.bytes && is_copied == is_plain_copy(output) &&
            (!only_mutable || is_mutable(i)))
          visit(output, Column{column.offset, column.bytes, column.values + first * column.bytes});
      }
    };
    leaves_.clear();
    for_each_output(true, [&](const Output&, const Column& column) {
      leaves_.push_back({column.offset, column.bytes / rows_an_item, column.values});
    });
    if (!leaves_.empty())
      reader_.read(rows_, count_ * rows_an_item, {leaves_.data(), leaves_.size()});
    for_each_output(false, [&](const Output& output, const Column& column) {
      compute(selection, output, column);
    });
  }

  void compute(const Selection& selection, const Output& output, const Column& column) {
    switch (output.reading) {
      case Reading::leaf:
        return join_frames(selection, output.strips, column);
      case Reading::rows:
        return (void)std::memcpy(column.values, rows_, count_ * column.bytes);
      case Reading::mask:
        return paths_.write_mask(selection, column.values);
      case Reading::terminated:
      case Reading::truncated:
        return write_endings(output.reading == Reading::truncated, column);
      case Reading::discounted_sum:
        return add_up_rewards(memory_, paths_, plan_.discount, column);
      case Reading::bootstrap_discount:
        return write_bootstrap_discounts(memory_, paths_, plan_.discount, column.values);
      case Reading::goal_offset:
        return (void)std::memcpy(column.values, offsets_of(selection.goal), count_ * sizeof(u32));
    }
  }

  void write_endings(bool truncated, const Column& column) const {
    const Link* const links = memory_.links;
    for (size_t i = 0; i < count_ * column.bytes; ++i) {
      const Link link = links[rows_[i]];  // padding has none
      column.values[i] = truncated ? !link.terminates && links[link.row].row == Link::kEpisodeEnds
                                   : link.terminates;
    }
  }

  // For stacks whose frames lie between each other, and so are joined after they are read.
  void join_frames(const Selection& selection, u64 strips, const Column& column) {
    const size_t stacks = count_ * selection.offsets.size();
    const u64 frame_bytes = column.bytes / selection.rows();
    const FrameLayout layout{selection.frames, strips, frame_bytes / strips};
    const auto read_frames = [&](RowReader& reader, size_t first, size_t some, char* frames) {
      const Column whole_frames{column.offset, frame_bytes, frames};
      reader.read(rows_ + first * layout.frames, some * layout.frames, {&whole_frames, 1});
    };
    if (column.offset >= kPacked) {
      read_frames(reader_, 0, stacks, column.values);
      return unjoined_.push_back({layout, column.values, stacks});
    }
    join_stacks(layout, column.values, stacks, [&](size_t first, size_t some, char* frames) {
      RowReader reader(memory_);
      read_frames(reader, first, some, frames);
    });
  }

  struct Unjoined {
    FrameLayout layout;
    char* stacks;
    size_t count;
  };

  Memory& memory_;
  const Plan& plan_;
  const Columns columns_;
  Paths paths_;
  RowReader reader_;
  const Rewrites rewrites_;
  const bool reads_mutable_apart_;
  const u64 seed_;
  Scratch<u32, 8 * kGroup> list_room_;
  u32* lists_;
  std::vector<Column> leaves_;
  std::vector<Unjoined> unjoined_;

  // Of the items that are being read.
  const u32* items_ = nullptr;
  size_t count_ = 0;
  size_t place_in_group_ = 0;  // of the first, if they are being read again
  const u32* rows_ = nullptr;  // of the latest selection
  u32* room_;                  // for those
  u32* goal_offsets_;
};

}  // namespace

Selection::Selection(Origin from, std::vector<i32> steps, Pick picked, bool pads_with_zeros,
                     u32 frame_count, u32 goal_number)
    : origin(from),
      offsets(std::move(steps)),
      pick(picked),
      zero_padding(pads_with_zeros),
      frames(frame_count),
      goal(goal_number) {
  if (offsets.empty()) fail(Fault::value, "a selection needs an offset");
  const auto [lowest, highest] = std::minmax_element(offsets.begin(), offsets.end());
  back = static_cast<u32>(std::max<i64>(0, -i64{*lowest}));
  ahead = static_cast<u32>(std::max(0, *highest)) + (pick != Pick::own);
  const auto is_gap = [](i64 offset, i64 next) { return next != offset + 1; };
  is_range = std::adjacent_find(offsets.begin(), offsets.end(), is_gap) == offsets.end();
}

void Plan::change_horizon(u32 other_n_step, double other_discount) {
  const auto is_sum = [](const Output& output) {
    return output.reading == Reading::discounted_sum;
  };
  if (other_n_step != n_step || other_discount != discount)
    reads_single_rewards |= std::any_of(outputs.begin(), outputs.end(), is_sum);
  n_step = other_n_step;
  discount = other_discount;
}

void Plan::check(const Memory& memory, Columns columns) const {
  const ItemShape& shape = memory.config.items;
  const RowShape& row = memory.header.rows;
  const auto lies_in_row = [&](u64 offset, u64 bytes) {
    return offset >= kPacked ? offset - kPacked < row.packed_leaves : offset + bytes <= row.bytes;
  };
  bool fits = outputs.size() == columns.count && memory.links;
  const bool has_transitions = shape.kind == ItemKind::transitions;
  for (const Selection& selection : selections) {
    fits = fits && selection.back <= shape.before && selection.ahead <= shape.most_steps_ahead() &&
           (selection.pick == Pick::own || has_transitions) &&
           (selection.frames == 1 || selection.frames == shape.frame_stack) &&
           (selection.origin == Origin::item || selection.offsets.size() == 1) &&
           (selection.origin != Origin::goal || selection.goal < goals.size()) &&
           (selection.origin != Origin::horizon || (has_transitions && n_step));
  }
  fits = fits && n_step <= shape.most_steps_ahead() && (goals.empty() || shape.future);
  for (size_t i = 0; fits && i < columns.count; ++i) {
    const Column& column = columns.first[i];
    const Output& output = outputs[i];
    const Selection& selection = selections.at(output.selection);
    const u64 rows = selection.rows();
    switch (output.reading) {
      case Reading::leaf:
        fits = output.strips && lies_in_row(column.offset, column.bytes / rows);
        break;
      case Reading::rows:
        fits = column.bytes == rows * sizeof(u32);
        break;
      case Reading::mask:
        fits = column.bytes == selection.offsets.size() && selection.origin == Origin::item;
        break;
      case Reading::terminated:
      case Reading::truncated:
        fits = column.bytes == rows && selection.pick == Pick::departure;
        break;
      case Reading::discounted_sum:
        fits = selection.origin == Origin::horizon && lies_in_row(column.offset, column.bytes);
        break;
      case Reading::bootstrap_discount:
        fits = column.bytes == sizeof(float) && selection.origin == Origin::horizon;
        break;
      case Reading::goal_offset:
        fits = column.bytes == sizeof(u32) && selection.origin == Origin::goal;
        break;
    }
  }
  if (!fits) fail(Fault::value, "the plan is not for this table");
  if (reads_single_rewards && memory.header.derived.summed) refuse_single_rewards();
}

void read_batch(Memory& memory, const Plan& plan, const u32* items, size_t count, Columns columns,
                u64 seed) {
  if (count == 0) return;
  if (plan.selections.empty()) return RowReader(memory).read(items, count, columns);
  // A load may have brought such items since the check, or a repair hidden them from it.
  for (size_t i = 0; plan.reads_single_rewards && memory.has(kFormColumn) && i < count; ++i) {
    if (memory.form_of(items[i]) == Form::summed) refuse_single_rewards();
  }
  const auto read_part = [&](size_t begin, size_t end) {
    BatchReader reader(memory, plan, columns, items + begin, end - begin, seed);
    for (size_t first = begin; first < end; first += reader.most_items)
      reader.read(items + first, std::min(reader.most_items, end - first), first);
    reader.finish();
  };
  // Few items are shared out better by their rows, and one reader decodes each leaf only once.
  if (count <= kGroup || memory.header.rows.packed_leaves) return read_part(0, count);
  u64 nanoseconds = 0;
  for (const Column& column : columns) nanoseconds += time_to_copy(count, column.bytes);
  share_work(count, nanoseconds, read_part);
}

void join_in_place(const FrameLayout& layout, char* stacks, size_t count) {
  const u64 bytes = layout.stack_bytes();
  join_stacks(layout, stacks, count, [=](size_t first, size_t some, char* frames) {
    std::memcpy(frames, stacks + first * bytes, some * bytes);
  });
}

u32 list_steps(const Memory& memory, u32 item, u32 count, u32* rows) {
  if (memory.steps_ahead) count = std::min(count, memory.steps_ahead[item] + 1);
  const Link* const links = memory.links;
  u32 row = rows[0] = item, listed = 1;
  while (listed < count) {
    // A guess that the processor can run ahead on, where following the link would make it wait.
    for (; listed < count && links[row].row == row + 1; ++listed) {
      asm("" : "+r"(row));
      rows[listed] = ++row;
    }
    if (listed == count || !links[row].leads_on()) break;
    rows[listed++] = row = links[row].row;
  }
  return listed;
}

}  // namespace shmreplay
