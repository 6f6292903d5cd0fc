#include "engine/stream.hpp"

namespace shmreplay {
namespace {

constexpr u32 kRowsInAMoment = 2;  // a final observation, and a first
// With smaller chunks, room that is taken ahead would be a large part of them.
constexpr u32 kLeastChunkBitsForRoomAhead = 3;
constexpr size_t kRowsInAPiece = 8192;
constexpr u64 kBytesInAPiece = 16 << 20;
constexpr size_t kTakenAtOnce = 8 * kGroup;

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

float discount_after(u32 steps, double discount) {
  double weight = 1;
  for (u32 step = 0; step < steps; ++step) weight *= discount;
  return static_cast<float>(weight);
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

// Keeps a second thread, or a signal handler, out of a stream that is in use.
class InUse {
 public:
  explicit InUse(std::atomic<bool>& flag) : flag_(flag) {
    if (flag.exchange(true))
      fail(Fault::order, "the stream is in use by another call; give each thread its own");
  }
  ~InUse() { flag_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool>& flag_;
};

// Puts the keys of a write that went in pieces in the order of their environments.
void sort_by_environment(std::vector<i64>& keys, const std::vector<u32>& environment_of_key,
                         size_t environments) {
  std::vector<size_t> next_place(environments + 1);
  for (size_t i = 0; i < keys.size(); ++i) ++next_place[environment_of_key[i] + 1];
  for (size_t number = 1; number < environments; ++number)
    next_place[number] += next_place[number - 1];
  std::vector<i64> sorted(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) sorted[next_place[environment_of_key[i]]++] = keys[i];
  keys.swap(sorted);
}

}  // namespace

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

Stream::Stream(Engine& engine, Caller& caller, size_t environments)
    : engine_(engine),
      shape_(engine.memory.config.items),
      environments_(environments),
      episodes_(environments),
      rewards_(shape_.kind == ItemKind::transitions ? environments * shape_.length : 0),
      steady_bootstrap_discount_(rewards_.empty() ? 1
                                                  : discount_after(shape_.length, shape_.discount)),
      tails_(engine, environments),
      advanced_(environments),
      rows_needed_(environments),
      items_(environments) {
  engine.with_lock(caller, [&] {
    tails_.open();
    for (size_t number = 0; number < environments; ++number)
      tails_.resume_unfilled(number, environments_[number]);
  });
}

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

// Under the lock. Tells how many of the items the limiter admits, or what to wait for.
Need Stream::wait_for_items(Caller& caller, size_t items, u64 claims_ahead, size_t& admitted) {
  const Limiter& limiter = engine_.index.limiter;
  const Counters& counters = engine_.header.counters;
  engine_.refuse_if_finished();
  admitted = items;
  if (items == 0 || limiter.can_insert(counters, claims_ahead + items)) return {};
  if (caller.waits_forever()) {
    admitted = limiter.admitted(kInserting, counters, claims_ahead, items);
    return {admitted == 0};
  }
  if (limiter.admits_whole(kInserting, counters, claims_ahead, items)) return {};
  if (items > limiter.largest_write(counters)) {
    fail(Fault::value, "this write completes ", items, " items, and the rate limiter of table '",
         engine_.name, "' admits at most ", limiter.largest_write(counters),
         " at once. With a timeout a write goes in whole or not at all: pass timeout=None, ",
         "write fewer steps, or widen the limiter");
  }
  return {items};
}

// Gives each environment room for its rows_needed_.
void Stream::take_chunks(Caller& caller, const Piece& piece) {
  const u32 bits = engine_.header.rows.chunk_bits;
  size_t missing = 0;
  for (size_t number = 0; number < environments(); ++number) {
    const u32 room = std::min(environments_[number].room(), rows_needed_[number]);
    missing += (size_t{rows_needed_[number] - room} + (size_t{1} << bits) - 1) >> bits;
  }
  size_t number = 0;
  const auto take_some = [&] {
    const size_t count = std::min(missing, kTakenAtOnce);
    engine_.index.require_chunks(count);
    for (size_t i = 0; i < count; ++i) {
      while (environments_[number].room() >= rows_needed_[number]) ++number;
      tails_.add_chunk(number, environments_[number]);
    }
    missing -= count;
    return missing != 0;
  };
  // A full queue's memory may be all that there is, so the write first waits for its turn.
  engine_.when_admitted(caller, kInserting, [&](u64 claims_ahead) {
    size_t admitted;
    const Need need = wait_for_items(caller, piece.items, claims_ahead, admitted);
    if (need.count == 0) take_some();
    return need;
  });
  if (missing) engine_.in_pieces(caller, take_some);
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

void Stream::allocate_blobs(Caller& caller, const StreamWrite& write, const Piece& piece) {
  const size_t first_event = piece.first * environments();
  size_t done = 0;
  engine_.in_pieces(caller, [&] {
    const size_t end = std::min(rows_.size(), done + kGroup);
    for (; done < end; ++done) {
      if (rows_[done]) write.payload.allocate_blob(engine_, rows_[done], first_event + done);
    }
    return done < rows_.size();
  });
  if (final_rows_.empty()) return;
  size_t finals_done = 0;
  engine_.with_lock(caller, [&] {
    for (; finals_done < final_rows_.size(); ++finals_done) {
      const FinalObservation& final = write.finals[finals_done];
      final.payload.allocate_blob(engine_, final_rows_[finals_done], final.value);
    }
  });
}

void Stream::copy_steps(const StreamWrite& write, const Piece& piece) {
  if (write.payload.count == 0) return;
  write.payload.write(engine_, rows_.data(), piece.first * environments(), rows_.size());
  for (size_t i = 0; i < final_rows_.size(); ++i) {
    // The step's own action and extras, and then its own observation.
    const Span row{final_rows_[i], 1};
    scatter(engine_.memory.row_array(), row, write.payload.columns, final_environments_[i]);
    write.finals[i].payload.write(engine_, row, write.finals[i].value);
  }
}

// Each of these two is under the lock, and is a short loop so that its cache misses overlap.
void Stream::add_runs(const NewItem* items, const SlotSpans& slots) {
  Chunks& chunks = engine_.index.chunks;
  const u32 bits = engine_.header.rows.chunk_bits;
  for (const Span span : slots) {
    Run* const runs = engine_.memory.runs + span.first;
    for (size_t i = 0; i < span.count; ++i) {
      const Run& run = items[i].run;
      runs[i] = run;
      chunks.add_run(run.first >> bits, chunks_reached(run, bits));
    }
    items += span.count;
  }
}

void Stream::join_episodes(const NewItem* items, u32 count, u32* episodes) {
  EpisodeCounter& counter = engine_.index.episodes;
  KnownEpisode* const known_episodes = episodes_.data();
  for (size_t i = 0; i < count; ++i)
    counter.prefetch(known_episodes[items[i].environment].token.record);
  for (size_t i = 0; i < count; ++i) {
    KnownEpisode& known = known_episodes[items[i].environment];
    if (known.number != items[i].episode) known = {items[i].episode, {}};
    episodes[i] = counter.join_live(known.token);
  }
}

// Under the lock: inserts that many of items_, whose steps the chains still hold.
void Stream::publish(size_t first, size_t count, const StreamWrite& write, Random& random,
                     i64* keys) {
  Index& index = engine_.index;
  const bool priority_by_environment = write.priorities.values && write.priorities.stride;
  const NewItem* items = items_.data() + first;
  while (count) {
    SlotSpans slots;
    index.take(count, slots);
    add_runs(items, slots);
    u32 episodes[SlotSpans::kMostSlots];
    join_episodes(items, slots.slot_count, episodes);
    double priorities[SlotSpans::kMostSlots];
    for (u32 i = 0; priority_by_environment && i < slots.slot_count; ++i)
      priorities[i] = write.priorities.values[items[i].environment];
    items += slots.slot_count;
    const Priorities given = priority_by_environment ? Priorities{priorities, 1} : write.priorities;
    index.publish(slots, {given, Form::fitting, episodes}, random, keys);
    keys += slots.slot_count;
    count -= slots.slot_count;
  }
}

// Under the lock, once the items hold their steps: drops old chunks, and takes the next ones ahead.
void Stream::move_tails() {
  Index& index = engine_.index;
  size_t short_of_room = 0;
  for (const u32 number : to_move_) {
    tails_.drop_unneeded(number, environments_[number]);
    short_of_room += environments_[number].room() < kRowsInAMoment;
  }
  index.blobs.release_queued();
  if (engine_.header.rows.chunk_bits < kLeastChunkBitsForRoomAhead) return;
  if (short_of_room && (engine_.header.cramped || !engine_.header.signature_bytes)) return;
  try {
    index.require_chunks(short_of_room);
  } catch (const Shortfall&) {
    return;  // the next write gets the memory
  }
  for (const u32 number : to_move_) {
    if (environments_[number].room() < kRowsInAMoment)
      tails_.add_chunk(number, environments_[number]);
  }
  has_room_ = true;
}

void Stream::commit(Caller& caller, Random& random, const StreamWrite& write,
                    std::vector<i64>& keys) {
  Index& index = engine_.index;
  size_t published = 0;
  bool stored = false;
  if (keys.size() + item_count_ > keys.capacity()) keys.reserve(2 * keys.size() + item_count_);
  if (engine_.is_shared()) {
    const u32 count = static_cast<u32>(std::min<size_t>(item_count_, SlotSpans::kMostSlots));
    index.fetch_for_publishing(count, 0);
  }
  const auto publish_admitted = [&](u64 claims_ahead) {
    size_t count;
    const Need need = wait_for_items(caller, item_count_ - published, claims_ahead, count);
    if (need.count) return need;
    index.key_map.require_new_keys(count);
    index.episodes.require(count);
    if (count) index.require_slots(count);
    if (!stored) {  // nothing can refuse the write now, so its steps become the stream's
      environments_.swap(advanced_);
      has_room_ = false;
      stored = true;
    }
    keys.resize(keys.size() + count);
    publish(published, count, write, random, keys.data() + keys.size() - count);
    published += count;
    if (published == item_count_) move_tails();
    return Need{};
  };
  do {
    engine_.when_admitted(caller, kInserting, publish_admitted);
  } while (published < item_count_);
}

// After a write that failed: gives back the room that it took, if that needs no wait.
void Stream::forget_unwritten() {
  has_room_ = false;
  engine_.if_lock_is_free([&] {
    for (size_t number = 0; number < environments(); ++number) {
      tails_.drop_unneeded(number, environments_[number]);
      tails_.drop_unwritten(number, environments_[number]);
    }
    engine_.index.blobs.release_queued();
  });
}

void Stream::write_piece(Caller& caller, Random& random, const StreamWrite& write,
                         const Piece& piece, std::vector<i64>& keys) {
  const bool takes_memory = piece.rows != 0;
  try {
    if (takes_memory) take_chunks(caller, piece);
    cut(write, piece);
    if (write.payload.blobs) allocate_blobs(caller, write, piece);
    if (write.payload.is_long(engine_)) caller.let_threads_run();
    copy_steps(write, piece);
    commit(caller, random, write, keys);
  } catch (...) {
    if (takes_memory) forget_unwritten();
    throw;
  }
}

void Stream::write(Caller& caller, Random& random, const StreamWrite& write,
                   std::vector<i64>& keys) {
  if (generation_ != fork_generation)
    fail(Fault::order, "a stream belongs to the process that made it; open a new one here");
  const InUse in_use(writing_);
  if (closed_) fail(Fault::order, "the stream is closed");
  engine_.index.check(write.priorities, environments());
  if (has_room_ && write.moments == 1 && !write.payload.blobs)
    return write_piece(caller, random, write, {0, 1}, keys);

  // A limiter can time out a later piece, after which the write could not be repeated.
  const bool whole = !caller.waits_forever() && !engine_.index.limiter.never_holds_up_inserts();
  Piece piece = measure_piece(write, 0, whole);
  if (piece.moments == write.moments) return write_piece(caller, random, write, piece, keys);
  std::vector<u32> environment_of_key;
  while (piece.moments) {
    write_piece(caller, random, write, piece, keys);
    for (size_t i = 0; environments() > 1 && i < item_count_; ++i)
      environment_of_key.push_back(items_[i].environment);
    caller.wait_forever();
    piece = measure_piece(write, piece.first + piece.moments, false);
    if (piece.moments) engine_.between_pieces(caller);
  }
  if (environments() > 1) sort_by_environment(keys, environment_of_key, environments());
}

void Stream::close() {
  if (generation_ != fork_generation) return;
  const InUse in_use(writing_);
  if (std::exchange(closed_, true)) return;
  engine_.if_lock_is_free([&] {
    for (size_t number = 0; number < environments(); ++number)
      tails_.leave_unfilled(number, environments_[number]);
  });
  tails_.release();
  engine_.tidy();
}

}  // namespace shmreplay
