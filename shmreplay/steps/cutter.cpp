#include "steps/cutter.hpp"

#include "steps/later_steps.hpp"
#include "storage/earlier_steps.hpp"

namespace shmreplay {

namespace {

// How many environments, from the first on, are steady and take a plain step, for as long as their
// rows lie side by side.
SHMREPLAY_VECTORISED u32 count_regular(const u8* events, const u8* is_steady, const u32* first,
                                       const u32* last, u32 most) {
  constexpr u32 kBlock = 128;
  const u32 first_row = first[0], last_row = last[0];
  for (u32 begin = 0; begin < most; begin += kBlock) {
    const size_t end = std::min(most, begin + kBlock);
    u32 irregular = most;
    for (size_t i = begin; i < end; ++i) {
      const u32 number = static_cast<u32>(i);
      const u32 is_odd = static_cast<u8>(((events[i] & ~kStart) ^ kStep) | (is_steady[i] ^ 1));
      const u32 is_apart = ((first[i] - number) ^ first_row) | ((last[i] - number) ^ last_row);
      irregular = std::min(irregular, number | -u32{(is_odd | is_apart) == 0});
    }
    if (irregular < most) return irregular;
  }
  return most;
}

// Gives that many environments the rows from `row` on. Their items and their latest steps are in
// the rows from `item` and from `latest` on.
SHMREPLAY_VECTORISED void advance_regular(Link* links, u32 item, u32 latest, u32 row, u32 count,
                                          u32* __restrict first, u32* __restrict last,
                                          u32* __restrict own_rows) {
  // A link that does not terminate is just its row, and a loop over bit-fields is not vectorised.
  using Word = u32 __attribute__((may_alias));
  Word* const to_new_rows = reinterpret_cast<Word*>(links + latest);
  for (size_t i = 0; i < count; ++i)
    to_new_rows[i] = last[i] = own_rows[i] = row + static_cast<u32>(i);
  std::memcpy(first, links + item, count * sizeof(Link));
  std::memset(static_cast<void*>(links + row), 0, count * sizeof(Link));
}

}  // namespace

Cutter::Cutter(Memory& memory, size_t environments, std::function<u32(size_t)> take_chunk)
    : memory_(memory),
      shape_(memory.config.items),
      take_chunk_(std::move(take_chunk)),
      shares_chain_(memory.header.rows.side_by_side && environments > 1),
      cursors_(environments, {shape_.length, Phase::open, true, false}),
      advanced_(cursors_),
      skips_(shape_.stride > shape_.length ? environments : 0) {}

void Cutter::Cursors::set(size_t number, const Cursor& cursor) {
  const Progress& own = cursor.progress;
  first[number] = cursor.first;
  last[number] = cursor.last;
  progress[number] = own;
  is_steady[number] = own.waiting == steady.waiting && own.phase == steady.phase &&
                      own.has_item == steady.has_item &&
                      own.has_unused_steps == steady.has_unused_steps;
}

// The row that the current environment's chain gives next.
u32 Cutter::next_row() {
  const u32 last = shares_chain_ ? advanced_last_shared_ : cursor_.last;
  if (last && (last + 1) >> chunk_bits_ == last >> chunk_bits_) return last + 1;
  const u32 chunk = take_chunk_(events_left_);
  added_chunks.push_back({environment_, last >> chunk_bits_, chunk});
  return chunk << chunk_bits_;
}

u32 Cutter::take_row(u32 previous) {
  const u32 row = next_row();
  cursor_.last = advanced_last_shared_ = row;
  memory_.links[row] = {0, false};
  if (memory_.previous) memory_.previous[row] = previous;
  return row;
}

// Gives a step its rows, after the step in that row, if there is one.
void Cutter::add_step(Brought brought, u32 previous, bool terminates) {
  u32 row = previous;
  if (stacks) {
    const BroughtStep step = write_->step(brought, event_);
    const u32 frames = stacks->count_rows(environment_, step, previous == 0);
    for (u32 frame = shape_.frame_stack - frames; frame < shape_.frame_stack; ++frame)
      assembled.push_back({row = take_row(row), step, frame});
  } else if (brought == Brought::own) {
    rows[event_ - first_event_] = row = take_row(previous);
  } else {
    assembled.push_back({row = take_row(previous), write_->step(brought, event_)});
  }
  if (previous) memory_.links[previous] = {row & Link::kEpisodeEnds, terminates};
  if (cursor_.progress.waiting++ == 0) cursor_.first = row;
}

// Makes an item of the oldest step that waits, and moves on by a stride.
void Cutter::emit() {
  Cursor& cursor = cursor_;
  Progress& progress = cursor.progress;
  const u32 row = cursor.first;
  if (shape_.kind == ItemKind::episodes) memory_.steps_ahead[row] = progress.waiting - 1;

  ItemRun* const latest = runs.size() > runs_before_ && progress.has_item ? &runs.back() : nullptr;
  if (latest && latest->environment == environment_ && latest->reach.items.end() == row &&
      row >> chunk_bits_ == latest->reach.items.first >> chunk_bits_) {
    ++latest->reach.items.count;
    latest->reach.newest_row = cursor.last;
  } else {
    const u32 oldest = oldest_row(memory_, row, shape_.before);
    runs.push_back({{{row, 1}, oldest, cursor.last}, environment_, false, !progress.has_item});
  }
  ++item_count;
  progress.has_item = true;
  progress.has_unused_steps = false;

  const u32 passed = std::min(shape_.stride, progress.waiting);
  progress.waiting -= passed;
  for (u32 step = 0; step < passed && progress.waiting; ++step)
    cursor.first = memory_.links[cursor.first].row;
}

// With `future`, once the episode's length is known.
void Cutter::emit_whole_episode() {
  episode_rows_.resize(cursor_.progress.waiting);
  u32 row = cursor_.first;
  for (u32& listed : episode_rows_) listed = std::exchange(row, u32{memory_.links[row].row});
  index_episode(memory_, episode_rows_);
  while (cursor_.progress.waiting > 1) emit();
}

void Cutter::end_episode() {
  Progress& progress = cursor_.progress;
  if (progress.phase == Phase::open) {
    // Between windows that lie apart, the latest row is not the episode's last.
    if (progress.waiting || skips_.empty()) last_rows_.push_back(cursor_.last);
    if (shape_.future) {
      emit_whole_episode();
    } else if (shape_.kind == ItemKind::transitions || shape_.tails) {
      const u32 left_over = shape_.kind == ItemKind::transitions;  // the last observation
      while (progress.waiting > left_over) emit();
    } else if (shape_.pad && progress.has_unused_steps) {
      emit();
    }
    short_episodes += !progress.has_item;
    ended.push_back(environment_);
  }
  progress = {};
  if (!skips_.empty()) advanced_skips_[environment_] = 0;
}

void Cutter::start_episode(Phase phase, Brought brought) {
  end_episode();
  add_step(brought, 0);
  cursor_.progress.phase = phase;
}

void Cutter::check_order(u8 event) const {
  const Phase phase = cursor_.progress.phase;
  const char* objection = nullptr;
  if (event & kStep && phase == Phase::unstarted) {
    objection = "has no first observation; call start() before step()";
  } else if (event & kStep && phase == Phase::ended) {
    objection = "has ended its episode; call start() before step()";
  } else if (event == kStart && (phase == Phase::started || phase == Phase::open)) {
    objection = "is in the middle of an episode; call end_episode() before start()";
  }
  if (!objection) return;
  fail(Fault::order, environments() == 1 ? "the stream" : text("environment ", environment_), ' ',
       objection);
}

void Cutter::cut_transition(u8 event) {
  Progress& progress = cursor_.progress;
  // The reset step of a next-step autoreset, whose other values mean nothing.
  if (progress.phase == Phase::ended && event & kStart && event & kStep)
    return start_episode(Phase::restarted, Brought::own);
  if (event & kBegin) start_episode(Phase::started, Brought::first);
  check_order(event);
  if (event == kStart) return start_episode(Phase::started, Brought::own);

  if (event & kStep) {
    add_step(event & kRestart ? Brought::final : Brought::own, cursor_.last, event & kTerminal);
    progress.phase = Phase::open;
    if (progress.waiting > shape_.most_steps_ahead()) emit();
  }
  if (!(event & kEnd)) return;
  end_episode();
  if (event & kStep) progress.phase = Phase::ended;
  if (event & kRestart) start_episode(Phase::restarted, Brought::own);
}

// For windows and episodes.
void Cutter::cut_step() {
  Progress& progress = cursor_.progress;
  const u32 gap = skips_.empty() ? 0 : shape_.stride - shape_.length;
  const u32 skips = gap ? advanced_skips_[environment_] : 0;
  if (skips) --advanced_skips_[environment_];
  if (skips > shape_.before) return;

  // Items that adjoin are linked too, so that their episode can be read back whole.
  const bool none_left_out = gap <= shape_.before || skips < shape_.before;
  const bool follows = progress.waiting || (progress.has_item && none_left_out);
  add_step(Brought::own, follows ? cursor_.last : 0);
  if (skips) {
    progress.waiting = 0;  // the next window only looks back on it
    return;
  }
  progress.phase = Phase::open;
  progress.has_unused_steps = true;
  if (progress.waiting < shape_.length) return;
  emit();
  if (gap) advanced_skips_[environment_] = gap;
}

void Cutter::cut_event(u8 event) {
  if (shape_.kind == ItemKind::transitions) return cut_transition(event);
  if (event & kStep) cut_step();
  if (event & kEnd) end_episode();
}

// Does what cut_event() would, for environments from this one on that each take a plain step in the
// middle of an episode, and whose rows lie side by side. Returns how many those are.
size_t Cutter::cut_across(size_t environment) {
  const u8* const events = write_->events + first_event_ + environment;
  if (!cursors_.is_steady[environment] || (*events & ~kStart) != kStep) return 0;

  const u32 row = next_row(), item = cursors_.first[environment];
  const u32 chunk_rows = u32{1} << chunk_bits_;
  const u32 room = chunk_rows - std::max(row & (chunk_rows - 1), item & (chunk_rows - 1));
  const u32 count =
      count_regular(events, &cursors_.is_steady[environment], &cursors_.first[environment],
                    &cursors_.last[environment],
                    static_cast<u32>(std::min<size_t>(room, environments() - environment)));
  advance_regular(memory_.links, item, cursors_.last[environment], row, count,
                  &advanced_.first[environment], &advanced_.last[environment], &rows[environment]);
  std::fill_n(&advanced_.is_steady[environment], count, 1);

  advanced_last_shared_ = row + count - 1;
  runs.push_back({{{item, count}, item, advanced_last_shared_}, environment_, true, false});
  item_count += count;
  return count;
}

void Cutter::cut(const StreamWrite& write, size_t first_event, size_t moments) {
  const size_t stride = environments();
  write_ = &write;
  first_event_ = first_event;
  events_left_ = moments * stride;
  runs_before_ = runs.size();
  chunk_bits_ = memory_.header.rows.chunk_bits;
  advanced_last_shared_ = last_shared_;
  advanced_skips_ = skips_;
  rows.resize(events_left_);
  assembled.clear();
  last_rows_.clear();
  if (stacks) stacks->begin_piece();

  const bool goes_across = shares_chain_ && moments == 1 && !stacks;  // those need assembling
  for (environment_ = 0; environment_ < stride;) {
    if (const size_t done = goes_across ? cut_across(environment_) : 0) {
      environment_ += static_cast<u32>(done);
      events_left_ -= done;
      continue;
    }
    cursor_ = cursors_.get(environment_);
    event_ = first_event + environment_;
    for (size_t moment = 0; moment < moments; ++moment, event_ += stride, --events_left_) {
      rows[event_ - first_event] = 0;
      cut_event(write.events[event_]);
    }
    advanced_.set(environment_++, cursor_);
  }
}

void Cutter::keep() {
  for (const u32 row : last_rows_) memory_.links[row] = {Link::kEpisodeEnds, false};
  std::swap(cursors_, advanced_);
  skips_.swap(advanced_skips_);
  last_shared_ = advanced_last_shared_;
  if (stacks) stacks->keep_piece();
}

void Cutter::unlink_latest_steps() {
  for (size_t environment = 0; environment < environments(); ++environment) {
    if (const u32 row = latest_row(environment)) memory_.links[row] = {0, false};
  }
}

u32 Cutter::latest_row(size_t environment) const {
  const Cursor cursor = cursors_.get(environment);
  return cursor.progress.phase == Phase::open ? cursor.last : 0;
}

u32 Cutter::oldest_needed(size_t environment) const {
  const Cursor cursor = cursors_.get(environment);
  if (cursor.progress.waiting) return oldest_row(memory_, cursor.first, shape_.before);
  // Between windows, the next one looks back on some of the latest steps.
  const u32 skips = skips_.empty() ? 0 : skips_[environment];
  if (!cursor.progress.has_item || skips >= shape_.before) return 0;
  return oldest_row(memory_, cursor.last, shape_.before - skips - 1);
}

void Cutter::list_needed_chunks(std::vector<u32>& chunks) const {
  u32 recent[4] = {};  // which leaves out nearly all repeats
  for (size_t environment = 0; environment < environments(); ++environment) {
    const Cursor cursor = cursors_.get(environment);
    u32 row = cursor.first;
    for (u32 step = 0; step < cursor.progress.waiting; ++step) {
      if (step) row = memory_.links[row].row;
      const u32 chunk = row >> chunk_bits_;
      if (std::exchange(recent[step % 4], chunk) != chunk) chunks.push_back(chunk);
    }
  }
}

}  // namespace shmreplay
