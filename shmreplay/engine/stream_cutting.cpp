// How a stream works out the rows and the items of a write. None of it needs the lock.
#include "engine/stream.hpp"

namespace shmreplay {
namespace {

constexpr size_t kRowsInAPiece = 8192;
constexpr u64 kBytesInAPiece = 16 << 20;

// Of `steps` rewards from place `oldest` on, in a ring of `size`.
double discounted_sum(const float* rewards, u32 size, u32 oldest, u32 steps, double discount) {
  double sum = 0, weight = 1;
  u32 place = oldest;
  for (u32 step = 0; step < steps; ++step) {
    sum += weight * rewards[place];
    weight *= discount;
    place = place + 1 == size ? 0 : place + 1;
  }
  return sum;
}

}  // namespace

// A Run tells a discount that has come to zero from a terminal step's by its sign.
float Stream::discount_after(u32 steps, double discount) {
  double weight = 1;
  for (u32 step = 0; step < steps; ++step) weight *= discount;
  const auto narrowed = static_cast<float>(weight);
  return narrowed == 0 ? -0.0f : narrowed;
}

// The sink of a dry run. Where rows lie does not matter to it, so it tells the cutter of one a
// step.
class Stream::Counter {
 public:
  Counter(Stream& stream, const StreamWrite& write, size_t number)
      : stacks_(stream.stacks_), write_(write), number_(number) {}

  size_t event = 0;
  size_t rows = 0, items = 0;

  u32 push(Brought brought, bool starts_episode) {
    rows += stacks_ ? stacks_->measure(number_, write_.step(brought, event), starts_episode) : 1;
    return 1;
  }
  void emit(u32, u32, u32, bool) { ++items; }
  u32 leave_step(u32) { return 1; }
  void drop(u32) {}
  void close() {}

 private:
  std::optional<Stacks>& stacks_;
  const StreamWrite& write_;
  const size_t number_;
};

// Gives one environment's steps their rows, and lists the items that they complete.
class Stream::Sink {
 public:
  Sink(Stream& stream, const StreamWrite& write, size_t first_event, u32 number)
      : stream_(stream),
        write_(write),
        walker_(stream.engine_.memory),
        first_event_(first_event),
        number_(number),
        environment_(stream.advanced_[number]) {}

  size_t event = 0;

  u32 push(Brought brought, bool starts_episode) {
    if (!starts_episode && write_.rewards) note_reward(write_.rewards[event]);
    if (stream_.stacks_) return push_frames(write_.step(brought, event), starts_episode);
    const u32 row = take_row();
    if (environment_.cutter.tail() == 0) environment_.first_row = row;
    if (brought == Brought::own) {
      stream_.rows_[event - first_event_] = row;
    } else {
      stream_.assembled_.push_back({row, write_.step(brought, event)});
    }
    return 1;
  }

  void emit(u32 length, u32 anchor, u32 steps, bool terminal) {
    Run run{environment_.first_row, length, anchor, 0, 1};
    if (stream_.shape_.kind != ItemKind::transitions) {
      number_window(run, environment_.cursor);
      environment_.cursor += stream_.shape_.stride;
    } else if (!stream_.rewards_.empty()) {
      const ItemShape& shape = stream_.shape_;
      const u32 place = environment_.cursor;
      const u32 oldest = place >= steps ? place - steps : place + shape.length - steps;
      run.reward = static_cast<float>(
          discounted_sum(own_rewards(), shape.length, oldest, steps, shape.discount));
      run.bootstrap_discount = terminal ? 0 : discount_after(steps, shape.discount);
    }
    *new_items(1) = {run, number_, environment_.episode};
  }

  u32 leave_step(u32 pending) {
    return stream_.stacks_ ? stream_.stacks_->leave_step(number_, pending) : 1;
  }
  void drop(u32 count) { environment_.first_row = walker_.after(environment_.first_row, count); }
  void close() { ++environment_.episode; }

  // Does what a cutter in its steady state would, for that many plain steps from `event` on.
  void take_steady_steps(size_t count) {
    // Copies, which the compiler need not read again after each store.
    const ItemShape shape = stream_.shape_;
    const StepWalker walker = walker_;
    const size_t stride = stream_.environments();
    const float* const new_rewards = write_.rewards ? write_.rewards + event : nullptr;
    float* const rewards = own_rewards();
    u32* const rows = stream_.rows_.data() + (event - first_event_);
    NewItem* const items = new_items(count);
    NewItem item{{environment_.first_row, environment_.cutter.tail() + 1, shape.frame_stack - 1, 0,
                  stream_.steady_bootstrap_discount_},
                 number_,
                 environment_.episode};
    u32 row = environment_.last_row, place = environment_.cursor;

    for (size_t i = 0; i < count; ++i) {
      row = walker.after(row);
      rows[i * stride] = row;
      items[i] = item;
      item.run.first = walker.after(item.run.first);
      if (shape.kind != ItemKind::transitions) number_window(items[i].run, place++);
      if (!new_rewards) continue;
      rewards[place] = new_rewards[i * stride];
      place = place + 1 == shape.length ? 0 : place + 1;
      items[i].run.reward = static_cast<float>(
          discounted_sum(rewards, shape.length, place, shape.length, shape.discount));
    }
    environment_.first_row = item.run.first;
    environment_.last_row = row;
    environment_.written += static_cast<u32>(count);
    environment_.cursor = place;
  }

 private:
  u32 take_row() {
    environment_.last_row = environment_.written
                                ? walker_.after(environment_.last_row)
                                : stream_.tails_.first_chunk(number_) << walker_.bits;
    ++environment_.written;
    return environment_.last_row;
  }

  // Gives rows to the newest frames of a stack. Only the last has the step's own number.
  u32 push_frames(const BroughtStep& step, bool starts_episode) {
    Stacks& stacks = *stream_.stacks_;
    const u32 rows = stacks.take_observation(number_, starts_episode);
    const u32 frames = stream_.shape_.frame_stack;
    for (u32 frame = frames - rows; frame < frames; ++frame) {
      const u32 row = take_row();
      if (starts_episode && frame == frames - rows) environment_.first_row = row;
      const u32 step_number = stacks.step_number(number_) - (frame + 1 < frames);
      stream_.assembled_.push_back({row, step, frame, step_number});
    }
    return rows;
  }

  void note_reward(float reward) {
    u32& place = environment_.cursor;
    own_rewards()[place] = reward;
    place = place + 1 == stream_.shape_.length ? 0 : place + 1;
  }

  float* own_rewards() {
    std::vector<float>& rewards = stream_.rewards_;
    return rewards.empty() ? nullptr : &rewards[size_t{number_} * stream_.shape_.length];
  }

  NewItem* new_items(size_t count) {
    std::vector<NewItem>& items = stream_.items_;
    stream_.item_count_ += count;
    if (stream_.item_count_ > items.size()) items.resize(2 * stream_.item_count_);
    return &items[stream_.item_count_ - count];
  }

  Stream& stream_;
  const StreamWrite& write_;
  const StepWalker walker_;
  const size_t first_event_;  // of the piece
  const u32 number_;
  Environment& environment_;
};

template <class AnySink>
void Stream::advance(Cutter& cutter, size_t number, u8 event, AnySink& sink) const {
  if (shape_.kind != ItemKind::transitions) return cutter.advance_windows(shape_, event, sink);
  const char* const objection = cutter.objection(event);
  if (objection) {
    fail(Fault::order, environments() == 1 ? "the stream" : text("environment ", number), ' ',
         objection);
  }
  cutter.advance_transitions(shape_, event, sink);
}

// Counts an environment's plain steps from that event up to `end`, if its cutter is steady.
size_t Stream::count_steady_steps(const Cutter& cutter, const u8* events, size_t event,
                                  size_t end) const {
  if (!steady_ || !(cutter == *steady_)) return 0;
  const size_t stride = environments();
  size_t count = 0;
  for (; event < end && events[event] == kStep; event += stride) ++count;
  return count;
}

// Adds that many moments to the piece, in a dry run.
void Stream::measure_moments(const StreamWrite& write, size_t moments, Piece& piece) {
  const size_t stride = environments();
  const size_t begin = (piece.first + piece.moments) * stride, end = begin + moments * stride;
  for (size_t number = 0; number < stride; ++number) {
    Cutter& cutter = advanced_[number].cutter;
    Counter counter(*this, write, number);
    for (counter.event = begin + number; counter.event < end; counter.event += stride) {
      const size_t steady_steps = count_steady_steps(cutter, write.events, counter.event, end);
      counter.rows += steady_steps;
      counter.items += steady_steps;
      counter.event += steady_steps * stride;
      if (counter.event < end) advance(cutter, number, write.events[counter.event], counter);
    }
    rows_needed_[number] += static_cast<u32>(counter.rows);
    piece.rows += counter.rows;
    piece.items += counter.items;
  }
  piece.moments += moments;
}

// A dry run from that moment on, which fills rows_needed_. A long write is cut into pieces, so that
// its first items can be evicted before its last steps take room.
Stream::Piece Stream::measure_piece(const StreamWrite& write, size_t first, bool whole) {
  const u64 most_bytes = std::min(kBytesInAPiece, engine_.memory.config.max_bytes / 64);
  advanced_ = environments_;
  std::fill(rows_needed_.begin(), rows_needed_.end(), 0);
  if (stacks_) stacks_->begin_piece();
  Piece piece{first, 0};
  u64 bytes = 0;
  while (first + piece.moments < write.moments) {
    const size_t moment = first + piece.moments;
    size_t moments = 1;  // or, where their size is known, as many as fill the piece
    if (!write.steps.blobs && write.steps.count && write.moments > 1) {
      const u64 moment_bytes = write.steps.bytes(0, environments());
      const u64 by_bytes = (most_bytes - std::min(most_bytes, bytes)) / (moment_bytes + 1);
      const u64 by_rows = (kRowsInAPiece - std::min(kRowsInAPiece, piece.rows)) / environments();
      moments = std::clamp<size_t>(std::min(by_bytes, by_rows), 1, write.moments - moment);
    }
    measure_moments(write, moments, piece);
    if (write.steps.count)
      bytes += write.steps.bytes(moment * environments(), moments * environments());
    const bool is_full = piece.rows >= kRowsInAPiece || bytes >= most_bytes;
    if (is_full && piece.items && !whole) break;
  }
  return piece;
}

// Cuts all the moments of one environment.
void Stream::cut_any(const StreamWrite& write, size_t first_event, u32 number) {
  Environment& environment = advanced_[number];
  environment = environments_[number];
  if (stacks_) stacks_->begin_cut(number);
  Sink sink(*this, write, first_event, number);
  const size_t stride = environments(), end = first_event + rows_.size();
  for (sink.event = first_event + number; sink.event < end; sink.event += stride) {
    const size_t steady_steps =
        count_steady_steps(environment.cutter, write.events, sink.event, end);
    if (steady_steps) sink.take_steady_steps(steady_steps);
    sink.event += steady_steps * stride;
    if (sink.event < end) advance(environment.cutter, number, write.events[sink.event], sink);
  }
  const u32 chunk_rows = StepWalker(engine_.memory).chunk_rows();
  if (environment.unneeded() >= chunk_rows || environment.room() < kRowsInAMoment)
    to_move_.push_back(number);
}

// Does what cut_any() does, for a single moment and for as long as each environment from `first` on
// takes a plain step in its steady state. Returns the first that does not.
size_t Stream::cut_steady(const StreamWrite& write, size_t first_event, size_t first) {
  if (!steady_) return first;
  const u8* const events = write.events + first_event;
  const size_t count = environments();
  if (items_.size() < item_count_ + count) items_.resize(item_count_ + 2 * count);
  // Copies, which the compiler need not read again after each store.
  const Cutter cutter = *steady_;
  const StepWalker walker(engine_.memory);
  const u32 n_step = write.rewards ? shape_.length : 0;
  const bool cuts_windows = shape_.kind != ItemKind::transitions;
  const u32 anchor = shape_.frame_stack - 1;
  const double discount = shape_.discount;
  const float bootstrap_discount = steady_bootstrap_discount_;
  const float* const new_rewards = write.rewards ? write.rewards + first_event : nullptr;
  float* const all_rewards = rewards_.data();
  const Environment* const before = environments_.data();
  Environment* const after = advanced_.data();
  u32* const rows = rows_.data();
  NewItem* item = items_.data() + item_count_;

  size_t number = first;
  for (; number < count; ++number) {
    const Environment& old = before[number];
    const bool is_plain_step = (events[number] & (kStep | kEnd | kBegin)) == kStep;
    if (!is_plain_step || !(old.cutter == cutter)) break;
    const u32 row = walker.after(old.last_row);
    rows[number] = row;

    double sum = 0;
    u32 place = 0;
    if (n_step == 1) {
      sum += new_rewards[number];
    } else if (n_step) {
      float* const rewards = all_rewards + number * n_step;
      rewards[old.cursor] = new_rewards[number];
      place = old.cursor + 1 == n_step ? 0 : old.cursor + 1;
      sum = discounted_sum(rewards, n_step, place, n_step, discount);
    }
    Run run{old.first_row, cutter.tail() + 1, anchor, static_cast<float>(sum), bootstrap_discount};
    if (cuts_windows) {
      number_window(run, old.cursor);
      place = old.cursor + 1;
    }
    *item++ = {run, static_cast<u32>(number), old.episode};

    const u32 written = old.written + 1;
    const bool must_move =
        written - cutter.tail() >= walker.chunk_rows() || old.capacity - written < kRowsInAMoment;
    after[number] = {cutter, walker.after(old.first_row), row, written, old.capacity, old.episode,
                     place};
    if (must_move) to_move_.push_back(static_cast<u32>(number));
  }
  item_count_ += number - first;
  return number;
}

// Works out the rows and the items, and leaves in advanced_ where each environment then stands.
void Stream::cut(const StreamWrite& write, const Piece& piece) {
  const size_t first_event = piece.first * environments();
  rows_.assign(piece.moments * environments(), 0);
  assembled_.clear();
  item_count_ = 0;
  to_move_.clear();
  for (size_t number = 0; number < environments(); ++number) {
    if (piece.moments == 1) number = cut_steady(write, first_event, number);
    if (number < environments()) cut_any(write, first_event, static_cast<u32>(number));
  }
}

}  // namespace shmreplay
