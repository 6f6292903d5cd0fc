// How a stream works out the rows and the items of a write. None of it needs the lock.
#include "engine/stream.hpp"

namespace shmreplay {
namespace {

constexpr size_t kRowsInAPiece = 8192;
constexpr u64 kBytesInAPiece = 16 << 20;

// Of `steps` rewards from place `oldest` on, in a ring of `size`.
double discounted_sum(const double* rewards, u32 size, u32 oldest, u32 steps, double discount) {
  double sum = 0, weight = 1;
  u32 place = oldest;
  for (u32 step = 0; step < steps; ++step) {
    sum += weight * rewards[place];
    weight *= discount;
    place = place + 1 == size ? 0 : place + 1;
  }
  return sum;
}

// The sink of a dry run.
struct Counter {
  u32 rows = 0;
  size_t items = 0;

  void push(bool) { ++rows; }
  void emit(u32, u32, bool) { ++items; }
  void drop(u32) {}
  void close() {}
};

}  // namespace

float Stream::discount_after(u32 steps, double discount) {
  double weight = 1;
  for (u32 step = 0; step < steps; ++step) weight *= discount;
  return static_cast<float>(weight);
}

// Gives one environment's steps their rows, and lists the items that they complete.
class Stream::Sink {
 public:
  Sink(Stream& stream, const StepWalker& walker, u32 number, Environment& environment)
      : stream_(stream), walker_(walker), number_(number), environment_(environment) {}

  u32* row_of_event = nullptr;
  double reward = 0;

  void push(bool is_final) {
    const u32 row = environment_.written ? walker_.after(environment_.last_row)
                                         : stream_.tails_.first_chunk(number_) << walker_.bits;
    environment_.last_row = row;
    ++environment_.written;
    if (is_final) {
      stream_.final_rows_.push_back(row);
      stream_.final_environments_.push_back(number_);
    } else {
      *row_of_event = row;
    }
    if (environment_.cutter.tail() == 0) {
      environment_.first_row = row;
    } else if (!stream_.rewards_.empty()) {
      // It takes the place of one that every item has summed, so a failed write leaves no trace.
      u32& place = environment_.reward_place;
      own_rewards()[place] = reward;
      place = place + 1 == stream_.shape_.length ? 0 : place + 1;
    }
  }

  void emit(u32 length, u32 anchor, bool terminal) {
    Run run{environment_.first_row, length, anchor, 0, 1};
    if (!stream_.rewards_.empty()) {
      const ItemShape& shape = stream_.shape_;
      const u32 steps = length - 1 - anchor;
      const u32 oldest = (environment_.reward_place + shape.length - steps) % shape.length;
      run.reward = static_cast<float>(
          discounted_sum(own_rewards(), shape.length, oldest, steps, shape.discount));
      run.bootstrap_discount = terminal ? 0 : discount_after(steps, shape.discount);
    }
    std::vector<NewItem>& items = stream_.items_;
    if (stream_.item_count_ == items.size()) items.resize(2 * items.size());
    items[stream_.item_count_++] = {run, number_, environment_.episode};
  }

  void drop(u32 count) { environment_.first_row = walker_.after(environment_.first_row, count); }
  void close() { ++environment_.episode; }

 private:
  double* own_rewards() {
    return stream_.rewards_.data() + size_t{number_} * stream_.shape_.length;
  }

  Stream& stream_;
  const StepWalker& walker_;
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

// A dry run from that moment on, which fills rows_needed_. A long write is cut into pieces, so that
// its first items can be evicted before its last steps take room.
Stream::Piece Stream::measure_piece(const StreamWrite& write, size_t first, bool whole) {
  const u64 most_bytes = std::min(kBytesInAPiece, engine_.memory.config.max_bytes / 64);
  advanced_ = environments_;
  std::fill(rows_needed_.begin(), rows_needed_.end(), 0);
  Piece piece{first, 0};
  u64 bytes = 0;
  while (first + piece.moments < write.moments) {
    const size_t first_event = (first + piece.moments) * environments();
    for (size_t number = 0; number < environments(); ++number) {
      Counter counter;
      advance(advanced_[number].cutter, number, write.events[first_event + number], counter);
      rows_needed_[number] += counter.rows;
      piece.rows += counter.rows;
      piece.items += counter.items;
    }
    ++piece.moments;
    if (write.payload.count) bytes += write.payload.bytes(engine_, first_event, environments());
    const bool is_full = piece.rows >= kRowsInAPiece || bytes >= most_bytes;
    if (is_full && piece.items && !whole) break;
  }
  return piece;
}

// Cuts all the moments of one environment.
void Stream::cut_any(const StreamWrite& write, const u8* events, u32 number) {
  const StepWalker walker(engine_.memory);
  Environment& environment = advanced_[number];
  environment = environments_[number];
  Sink sink(*this, walker, number, environment);
  if (write.rewards) sink.reward = write.rewards[number];
  for (size_t event = number; event < rows_.size(); event += environments()) {
    sink.row_of_event = &rows_[event];
    advance(environment.cutter, number, events[event], sink);
  }
  if (environment.unneeded() >= walker.chunk_rows() || environment.room() < kRowsInAMoment)
    to_move_.push_back(number);
}

// Does what cut_any() does, for a single moment and for as long as each environment from `first` on
// takes a plain step in its steady state. Returns the first that does not.
size_t Stream::cut_steady(const StreamWrite& write, const u8* events, size_t first) {
  const std::optional<Cutter> steady = Cutter::steady(shape_);
  if (!steady) return first;
  const size_t count = environments();
  if (items_.size() < item_count_ + count) items_.resize(item_count_ + 2 * count);
  // Copies, which the compiler need not read again after each store.
  const Cutter cutter = *steady;
  const StepWalker walker(engine_.memory);
  const u32 n_step = rewards_.empty() ? 0 : shape_.length;
  const u32 anchor = n_step ? shape_.frame_stack - 1 : 0;
  const double discount = shape_.discount;
  const float bootstrap_discount = steady_bootstrap_discount_;
  const double* const new_rewards = write.rewards;
  double* const all_rewards = rewards_.data();
  const Environment* const before = environments_.data();
  Environment* const after = advanced_.data();
  u32* const rows = rows_.data();
  NewItem* item = items_.data() + item_count_;

  size_t number = first;
  for (; number < count; ++number) {
    const Environment& old = before[number];
    const bool is_plain_step = (events[number] & (kStep | kEnd)) == kStep;
    if (!is_plain_step || !(old.cutter == cutter)) break;
    const u32 row = walker.after(old.last_row);
    rows[number] = row;

    double sum = 0;
    u32 place = 0;
    if (n_step == 1) {
      sum += new_rewards[number];
    } else if (n_step) {
      double* const rewards = all_rewards + number * n_step;
      rewards[old.reward_place] = new_rewards[number];
      place = old.reward_place + 1 == n_step ? 0 : old.reward_place + 1;
      sum = discounted_sum(rewards, n_step, place, n_step, discount);
    }
    const Run run{old.first_row, cutter.tail() + 1, anchor, static_cast<float>(sum),
                  bootstrap_discount};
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
  const u8* const events = write.events + piece.first * environments();
  rows_.assign(piece.moments * environments(), 0);
  final_rows_.clear();
  final_environments_.clear();
  item_count_ = 0;
  to_move_.clear();
  for (size_t number = 0; number < environments(); ++number) {
    if (piece.moments == 1) number = cut_steady(write, events, number);
    if (number < environments()) cut_any(write, events, static_cast<u32>(number));
  }
}

}  // namespace shmreplay
