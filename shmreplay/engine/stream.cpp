// How a stream takes room, and publishes the items of its steps.
#include "engine/stream.hpp"

#include <numeric>

#include "engine/batch_rows.hpp"

namespace shmreplay {
namespace {

// With smaller chunks, room that is taken ahead would be a large part of them.
constexpr u32 kLeastChunkBitsForRoomAhead = 3;
constexpr size_t kTakenAtOnce = 8 * kGroup;
// In one hold of the lock. The end of a long episode can complete many more.
constexpr size_t kPublishedAtOnce = 64 * kGroup;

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

// A limiter can time out a later piece, after which the write could not be repeated.
bool must_go_whole(const Engine& engine, const Caller& caller) {
  return !caller.waits_forever() && !engine.index.limiter.never_holds_up_inserts();
}

// Puts the keys of a write that went in pieces in the order of their environments, which have that
// many each.
void sort_by_environment(std::vector<i64>& keys, const std::vector<u32>& environment_of_key,
                         const std::vector<u64>& counts) {
  std::vector<u64> next_place(counts.size());
  std::exclusive_scan(counts.begin(), counts.end(), next_place.begin(), u64{0});
  std::vector<i64> sorted(keys.size());
  for (size_t i = 0; i < keys.size(); ++i) sorted[next_place[environment_of_key[i]]++] = keys[i];
  keys.swap(sorted);
}

}  // namespace

Stream::Stream(Engine& engine, Caller& caller, size_t environments)
    : engine_(engine),
      shape_(engine.memory.config.items),
      environments_(environments),
      episodes_(environments),
      rewards_(shape_.kind == ItemKind::transitions ? environments * shape_.length : 0),
      steady_(Cutter::steady(shape_)),
      steady_bootstrap_discount_(rewards_.empty() ? 1
                                                  : discount_after(shape_.length, shape_.discount)),
      tails_(engine, environments),
      versions_(engine, environments),
      advanced_(environments),
      rows_needed_(environments),
      items_(environments) {
  engine.with_lock(caller, [&] {
    tails_.open();
    for (size_t number = 0; number < environments; ++number)
      tails_.resume_unfilled(number, environments_[number]);
  });
}

// Under the lock. Tells how many of the items the limiter admits, or what to wait for.
Need Stream::wait_for_items(Caller& caller, size_t items, u64 booked_ahead, size_t& admitted) {
  const Limiter& limiter = engine_.index.limiter;
  const Counters& counters = engine_.header.counters;
  engine_.refuse_if_finished();
  admitted = items;
  if (items == 0 || limiter.can_insert(counters, booked_ahead + items)) return {};
  if (caller.waits_forever()) {
    admitted = limiter.admitted(kInserting, counters, booked_ahead, items);
    return {admitted == 0};
  }
  if (limiter.admits_whole(kInserting, counters, booked_ahead, items)) return {};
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
  // A full queue's memory may be all that there is, so the write first waits for its turn. But
  // items below the floor must not wait, and it does not yet know which those are.
  engine_.when_admitted(caller, kInserting, [&](u64 booked_ahead) {
    const bool waits_later = engine_.header.counters.floor && !engine_.header.cramped;
    size_t admitted;
    const Need need = wait_for_items(caller, waits_later ? 0 : piece.items, booked_ahead, admitted);
    if (need.count == 0) take_some();
    return need;
  });
  if (missing) engine_.in_pieces(caller, take_some);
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
    const u64* const versions = versions_.from(static_cast<size_t>(items - items_.data()));
    items += slots.slot_count;
    const Priorities given = priority_by_environment ? Priorities{priorities, 1} : write.priorities;
    index.publish(slots, {given, Form::fitting, episodes, 0, versions}, random, keys);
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
  const size_t most = must_go_whole(engine_, caller) ? item_count_ : kPublishedAtOnce;
  if (keys.size() + item_count_ > keys.capacity()) keys.reserve(2 * keys.size() + item_count_);
  if (engine_.is_shared()) {
    const u32 count = static_cast<u32>(std::min<size_t>(item_count_, SlotSpans::kMostSlots));
    index.fetch_for_publishing(count, 0);
  }
  const auto publish_admitted = [&](u64 booked_ahead) {
    size_t count;
    const size_t left = item_count_ - published;
    const Need need = wait_for_items(caller, versions_.fresh_among_last(left), booked_ahead, count);
    if (need.count) return need;
    count = std::min(versions_.items_with(count, left), most);
    index.key_map.require_new_keys(count);
    index.episodes.require(count);
    if (count) index.require_slots(count);
    if (!is_stored_) {  // nothing can refuse the write now, so its steps become the stream's
      environments_.swap(advanced_);
      has_room_ = false;
      is_stored_ = true;
    }
    keys.resize(keys.size() + count);
    publish(published, count, write, random, keys.data() + keys.size() - count);
    published += count;
    if (published == item_count_) move_tails();
    return Need{};
  };
  engine_.when_admitted(caller, kInserting, publish_admitted);
  while (published < item_count_) {
    caller.wait_forever();
    engine_.between_pieces(caller);
    engine_.when_admitted(caller, kInserting, publish_admitted);
  }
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
  // One moment replaces only a reward that every item has summed, but several may replace more.
  std::vector<float> rewards_before;
  if (piece.moments > 1) rewards_before = rewards_;
  is_stored_ = false;
  try {
    if (takes_memory) take_chunks(caller, piece);
    cut(write, piece);
    copy_steps(caller, write, piece);
    versions_.read(items_.data(), item_count_);
    commit(caller, random, write, keys);
  } catch (...) {
    versions_.forget();
    if (is_stored_ && stacks_) stacks_->keep_piece();
    if (!is_stored_ && piece.moments > 1) rewards_.swap(rewards_before);
    if (takes_memory) forget_unwritten();
    throw;
  }
  if (stacks_) stacks_->keep_piece();
}

void Stream::check_process() const {
  if (generation_ != fork_generation)
    fail(Fault::order, "a stream belongs to the process that made it; open a new one here");
}

void Stream::check_open() const {
  if (closed_) fail(Fault::order, "the stream is closed");
}

void Stream::write(Caller& caller, Random& random, const StreamWrite& write,
                   std::vector<i64>& keys) {
  check_process();
  const InUse in_use(writing_);
  check_open();
  engine_.index.check(write.priorities, environments());
  key_counts_.clear();
  if (stacks_) {
    stacks_->check(write.steps);
  } else if (has_room_ && write.moments == 1 && !brings_blobs(write.steps)) {
    return write_piece(caller, random, write, {0, 1}, keys);
  }

  if (write.steps.is_long()) caller.let_threads_run();
  Piece piece = measure_piece(write, 0, must_go_whole(engine_, caller));
  if (piece.moments == write.moments) return write_piece(caller, random, write, piece, keys);
  const bool is_vector = environments() > 1;
  const size_t expected_keys =
      std::min(write.steps.count, piece.items * (write.moments / piece.moments + 1));
  std::vector<u32> environment_of_key;
  keys.reserve(expected_keys);
  if (is_vector) environment_of_key.reserve(expected_keys);
  while (piece.moments) {
    write_piece(caller, random, write, piece, keys);
    for (size_t i = 0; is_vector && i < item_count_; ++i)
      environment_of_key.push_back(items_[i].environment);
    caller.wait_forever();
    piece = measure_piece(write, piece.first + piece.moments, false);
    if (piece.moments) engine_.between_pieces(caller);
  }
  key_counts_.assign(environments(), is_vector ? 0 : keys.size());
  for (const u32 number : environment_of_key) ++key_counts_[number];
  if (is_vector) sort_by_environment(keys, environment_of_key, key_counts_);
}

std::vector<u64> Stream::keys_by_environment() {
  const InUse in_use(writing_);
  if (!key_counts_.empty()) return key_counts_;
  std::vector<u64> counts(environments());
  for (size_t i = 0; i < item_count_; ++i) ++counts[items_[i].environment];
  return counts;
}

void Stream::list_latest_rows(u32* rows) {
  check_process();
  const InUse in_use(writing_);
  check_open();
  const StepWalker walker(engine_.memory);
  for (const Environment& environment : environments_) {
    if (environment.cutter.is_under_way()) {
      list_stack(walker, shape_, environment.first_row, environment.cutter.tail() - 1, rows);
    } else {
      std::fill_n(rows, shape_.frame_stack, 0);
    }
    rows += shape_.frame_stack;
  }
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
