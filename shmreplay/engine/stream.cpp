// How a stream goes through a write, piece by piece.
#include "engine/stream.hpp"

#include <numeric>

namespace shmreplay {

namespace {

constexpr size_t kRowsInAPiece = 8192;
constexpr u64 kBytesInAPiece = 16 << 20;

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

}  // namespace

Stream::Stream(Engine& engine, Caller& caller, size_t environments)
    : engine_(engine),
      room_(engine),
      cutter_(engine.memory, environments,
              [this](size_t rows) { return room_.take(*caller_, cutter_, rows, only_stores_); }),
      episodes_(environments),
      versions_(engine.memory.versions ? environments : 0) {
  room_.open(caller, cutter_);
}

void Stream::check_usable() const {
  if (generation_ != fork_generation)
    fail(Fault::order, "a stream belongs to the process that made it; open a new one here");
  if (closed_) fail(Fault::order, "the stream is closed");
}

void Stream::write(Caller& caller, Random& random, const StreamWrite& write,
                   const Options& options) {
  if (generation_ != fork_generation) check_usable();
  const InUse in_use(writing_);
  check_usable();
  engine_.index.check(options.priorities, environments());
  if (cutter_.stacks) cutter_.stacks->check(write.steps);
  if (waiting_items() && (earlier_.empty() || earlier_.back().end < cutter_.item_count))
    earlier_.push_back({cutter_.item_count, priorities_});
  const Priorities& given = options.priorities;
  priorities_.assign(given.values, given.values + (!given.values  ? 0
                                                   : given.stride ? environments()
                                                                  : 1));

  size_t moments_stored = 0;
  bool has_begun = false;
  const auto begin = [&] {
    if (std::exchange(has_begun, true)) return;
    keys_.clear();
    key_count_ = 0;
  };
  try {
    if (waiting_items() && !options.only_stores) publish_waiting(caller, random, nullptr);
    begin();
    write_pieces(caller, random, write, options, moments_stored);
  } catch (const Error&) {
    if (moments_stored && moments_stored < write.moments) end_episodes();
    writes_stored_ += moments_stored != 0;
    throw;
  } catch (...) {
    begin();
    if (moments_stored < write.moments) keep_the_rest(random, write, options, moments_stored);
    writes_stored_ += moments_stored != 0;
    throw;
  }
  ++writes_stored_;
}

// A long write goes in pieces, so that its first items can be evicted before its last steps take
// room.
size_t Stream::moments_in_piece(const StreamWrite& write, size_t first) const {
  const size_t left = write.moments - first;
  if (left == 1) return 1;
  const u64 most_bytes = std::min(kBytesInAPiece, engine_.memory.config.max_bytes / 64);
  const size_t most = std::min(left, std::max<size_t>(1, kRowsInAPiece / environments()));
  const auto bytes_of = [&](size_t moment) {
    return write.steps.bytes(moment * environments(), environments());
  };
  if (!write.steps.blobs) return std::clamp<size_t>(most_bytes / (bytes_of(0) + 1), 1, most);
  size_t moments = 0;
  for (u64 bytes = 0; moments < most && bytes < most_bytes;) bytes += bytes_of(first + moments++);
  return std::max<size_t>(moments, 1);
}

// A piece that completes no item makes no room, and would only keep the write from being refused
// whole. So it goes on to an item's length, or to an episode's end.
size_t Stream::moments_to_an_item(const StreamWrite& write, size_t first) const {
  const size_t most =
      std::min<u64>(write.moments - first, u64{engine_.memory.config.items.most_steps_ahead()} + 1);
  const u8* const begin = write.events + first * environments();
  const u8* const last = begin + most * environments() - 1;
  const u8* const end = std::find_if(begin, last, [](u8 event) { return event & (kEnd | kBegin); });
  return static_cast<size_t>(end - begin) / environments() + 1;
}

void Stream::write_pieces(Caller& caller, Random& random, const StreamWrite& write,
                          const Options& options, size_t& moments_stored) {
  // A limiter can time out a later piece, after which the write could not be repeated.
  const bool whole = !caller.waits_forever() && !engine_.index.limiter.never_holds_up_inserts();
  const Steps& steps = write.steps;
  if (steps.count >= kLongCallItems || steps.bytes(0, steps.count) >= kLongCopyBytes)
    caller.let_threads_run();
  while (moments_stored < write.moments) {
    const size_t left = write.moments - moments_stored;
    size_t moments = whole ? left : moments_in_piece(write, moments_stored);
    if (moments < left) moments = std::max(moments, moments_to_an_item(write, moments_stored));
    write_piece(caller, random, write, options, moments_stored, moments);
    caller.wait_forever();
    if (moments_stored < write.moments) engine_.between_pieces(caller);
  }
}

// After an interruption. A write that was waiting for the limiter would have gone on, so its steps
// are kept. Any other was being stopped. Either way, the next write leaves no gap in an episode.
void Stream::keep_the_rest(Random& random, const StreamWrite& write, const Options& options,
                           size_t& moments_stored) {
  if (engine_.index.limiter.never_holds_up_inserts() || engine_.header.finished)
    return end_episodes();
  try {
    QuietCaller caller;
    write_pieces(caller, random, write, {options.priorities, options.compressing, true},
                 moments_stored);
  } catch (const Error&) {
    end_episodes();
  }
}

// It takes no row and no lock, and so cannot fail.
void Stream::end_episodes() {
  const std::vector<u8> events(environments(), kEnd);
  const size_t first_run = cutter_.runs.size();
  cutter_.cut({{}, events.data(), 1}, 0, 1);
  read_versions(first_run);
  cutter_.keep();
}

void Stream::break_off() {
  const InUse in_use(writing_);
  check_usable();
  end_episodes();
}

// Moves `first` on as soon as the steps have become the stream's.
void Stream::write_piece(Caller& caller, Random& random, const StreamWrite& write,
                         const Options& options, size_t& first, size_t moments) {
  const size_t first_event = first * environments();
  const size_t runs = cutter_.runs.size(), items = cutter_.item_count;
  const size_t chunks = cutter_.added_chunks.size(), ended = cutter_.ended.size();
  const size_t short_episodes = cutter_.short_episodes;
  bool is_stored = false;
  const auto store = [&] {
    cutter_.keep();
    is_stored = true;
    first += moments;
  };
  caller_ = &caller;
  only_stores_ = options.only_stores;
  try {
    cutter_.cut(write, first_event, moments);
    if (cutter_.item_count - items >= kLongSequence) fetch_columns(runs);
    copy_steps(caller, write, options, first_event);
    read_versions(runs);
    if (options.only_stores) return store();
    publish_waiting(caller, random, std::cref(store));
  } catch (...) {
    if (is_stored) throw;
    cutter_.unlink_latest_steps();
    cutter_.runs.resize(runs);
    cutter_.item_count = items;
    cutter_.ended.resize(ended);
    cutter_.short_episodes = short_episodes;
    ranks_.resize(std::min(ranks_.size(), items));
    for (ItemVersions& versions : versions_) versions.forget();
    room_.take_back(cutter_, chunks);
    throw;
  }
}

// What publishing writes has long left the cache. Fetching it during the copy shortens the lock's
// hold.
void Stream::fetch_columns(size_t first_run) const {
  for (size_t number = first_run; number < cutter_.runs.size(); ++number) {
    const Span rows = cutter_.runs[number].reach.items;
    fetch_to_write(engine_.memory.items + rows.first, rows.count * sizeof(Item));
    fetch_to_write(engine_.memory.item_episodes + rows.first, rows.count * sizeof(u32));
  }
  // The next vector step's links most likely follow this one's.
  const u32 newest = cutter_.runs.back().reach.newest_row;
  if (cutter_.shares_chain())
    fetch_to_write(engine_.memory.links + newest, environments() * sizeof(Link));
}

void Stream::read_versions(size_t first_run) {
  for (size_t number = first_run; !versions_.empty() && number < cutter_.runs.size(); ++number) {
    const ItemRun& run = cutter_.runs[number];
    for (u32 i = 0; i < run.reach.items.count; ++i) {
      ItemVersions& versions = versions_[run.environment + i * run.goes_across];
      const u32 steps_on = i || !run.starts_episode ? engine_.memory.config.items.stride : 0;
      ranks_.push_back(versions.of(engine_.memory, run.reach.items.first + i, steps_on));
    }
  }
}

std::vector<u64> Stream::keys_by_environment() const {
  std::vector<u64> counts(environments());
  for (const KeyRun& run : keys_) {
    for (u32 i = 0; i < run.count; ++i) ++counts[run.environment + i * run.goes_across];
  }
  return counts;
}

void Stream::list_keys(i64* keys) const {
  u32 environment = 0;
  bool are_in_order = true;
  for (const KeyRun& run : keys_) {
    are_in_order &= run.environment >= environment;
    environment = run.environment + (run.count - 1) * run.goes_across;
  }
  if (are_in_order) {
    for (auto run = keys_.begin(); run != keys_.end();) {
      const i64 first = run->first;
      i64 count = 0;
      for (; run != keys_.end() && run->first == first + count; ++run) count += run->count;
      count_up(keys, static_cast<size_t>(count), first);
      keys += count;
    }
    return;
  }
  std::vector<u64> next_place = keys_by_environment();
  std::exclusive_scan(next_place.begin(), next_place.end(), next_place.begin(), u64{0});
  for (const KeyRun& run : keys_) {
    for (u32 i = 0; i < run.count; ++i)
      keys[next_place[run.environment + i * run.goes_across]++] = run.first + i;
  }
}

void Stream::list_latest_rows(u32* rows) {
  const InUse in_use(writing_);
  check_usable();
  for (size_t number = 0; number < environments(); ++number)
    rows[number] = cutter_.latest_row(number);
}

void Stream::close() {
  if (generation_ != fork_generation) return;
  const InUse in_use(writing_);
  if (!std::exchange(closed_, true)) room_.close(cutter_);
}

}  // namespace shmreplay
