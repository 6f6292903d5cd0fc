#include "steps/cutter.hpp"

#include "steps/later_steps.hpp"
#include "storage/earlier_steps.hpp"

namespace shmreplay {

Cutter::Cutter(Memory& memory, size_t environments, std::function<u32(size_t)> take_chunk)
    : memory_(memory),
      shape_(memory.config.items),
      environments_(environments),
      take_chunk_(std::move(take_chunk)),
      shares_chain_(memory.header.rows.side_by_side && environments > 1),
      cursors_(environments),
      skips_(shape_.stride > shape_.length ? environments : 0) {}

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
  cursor.latest_item = row;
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
  emit_until(1);
}

void Cutter::end_episode() {
  Progress& progress = cursor_.progress;
  if (progress.phase == Phase::open) {
    // Between windows that lie apart, the latest row is not the episode's last.
    if (progress.waiting || skips_.empty()) last_rows_.push_back(cursor_.last);
    if (shape_.future) {
      emit_whole_episode();
    } else if (shape_.kind == ItemKind::transitions || shape_.tails) {
      emit_until(shape_.kind == ItemKind::transitions);  // the last observation is no item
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

// Whether a plain step completes one transition, in a chain that environments share.
bool Cutter::is_steady(const Progress& progress) const {
  return shares_chain_ && !stacks && progress.phase == Phase::open && progress.has_item &&
         progress.waiting == shape_.length;
}

// Cuts that many events of the current environment.
void Cutter::cut_environment(size_t moments) {
  while (moments) {
    size_t done = moments >= kLongSequence ? cut_along(moments) : 0;
    if (done == 0) {
      rows[event_ - first_event_] = 0;
      cut_event(write_->events[event_]);
      done = 1;
    }
    moments -= done;
    events_left_ -= done;
    event_ += done * environments_;
  }
}

void Cutter::cut(const StreamWrite& write, size_t first_event, size_t moments) {
  write_ = &write;
  first_event_ = first_event;
  events_left_ = moments * environments_;
  runs_before_ = runs.size();
  chunk_bits_ = memory_.header.rows.chunk_bits;
  advanced_last_shared_ = last_shared_;
  advanced_skips_ = skips_;
  rows.resize(events_left_);
  assembled.clear();
  last_rows_.clear();
  if (stacks) stacks->begin_piece();

  advanced_.clear();
  for (const CursorGroup& group : cursors_.groups()) {
    for (u32 member = 0; member < group.count;) {
      environment_ = group.environment + member;
      event_ = first_event + environment_;
      cursor_ = group.of(member);
      u32 done = group.is_steady && moments == 1 ? cut_across(group.count - member) : 0;
      if (done == 0) {
        cut_environment(moments);
        done = 1;
      }
      advanced_.append(cursor_, done, is_steady(cursor_.progress));
      member += done;
    }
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
  for (const CursorGroup& group : cursors_.groups()) {
    for (u32 member = 0; member < group.count; ++member) {
      u32 row = group.of(member).first;
      for (u32 step = 0; step < group.cursor.progress.waiting; ++step) {
        if (step) row = memory_.links[row].row;
        const u32 chunk = row >> chunk_bits_;
        if (std::exchange(recent[step % 4], chunk) != chunk) chunks.push_back(chunk);
      }
    }
  }
}

}  // namespace shmreplay
