// How a stream publishes the items that its steps have completed.
#include "engine/stream.hpp"

namespace shmreplay {

namespace {

// In one hold of the lock. The end of a long episode can complete many more.
constexpr size_t kPublishedAtOnce = 64 * kGroup;

}  // namespace

// The limiter counts only fresh items: those that are not below the floor. These need the lock.
size_t Stream::fresh_among_waiting() const {
  const u64 floor = engine_.header.counters.floor;
  if (!floor) return waiting_items();
  const auto first = ranks_.begin() + static_cast<std::ptrdiff_t>(published_);
  return static_cast<size_t>(
      std::count_if(first, ranks_.end(), [=](u64 rank) { return rank >= floor; }));
}

// How many of the waiting items, from the first on, have only that many fresh ones.
size_t Stream::waiting_items_with(size_t fresh) const {
  const u64 floor = engine_.header.counters.floor;
  if (!floor) return fresh;
  size_t count = 0;
  for (; count < waiting_items(); ++count) {
    if (ranks_[published_ + count] >= floor && fresh-- == 0) break;
  }
  return count;
}

// Under the lock. Tells how many of the waiting items may go in, or what to wait for.
Need Stream::admit(Caller& caller, bool whole, u64 booked_ahead, size_t& admitted) {
  const Limiter& limiter = engine_.index.limiter;
  const Counters& counters = engine_.header.counters;
  engine_.refuse_if_finished();
  admitted = waiting_items();
  if (limiter.can_insert(counters, booked_ahead + admitted)) return {};
  const size_t fresh = fresh_among_waiting();
  if (fresh == 0) return {};
  if (!whole || caller.waits_forever()) {
    admitted = waiting_items_with(limiter.admitted(kInserting, counters, booked_ahead, fresh));
    return {admitted == 0};
  }
  if (limiter.admits_whole(kInserting, counters, booked_ahead, fresh)) return {};
  if (fresh > limiter.largest_write(counters)) {
    fail(Fault::value, "this write completes ", fresh, " items, and the rate limiter of table '",
         engine_.name, "' admits at most ", limiter.largest_write(counters),
         " at once. With a timeout a write goes in whole or not at all: pass timeout=None, ",
         "write fewer steps, or widen the limiter");
  }
  return {fresh};
}

// A write that can still be refused gives `on_admission`, which runs once nothing can refuse it.
void Stream::publish_waiting(Caller& caller, Random& random,
                             const std::function<void()>& on_admission) {
  Index& index = engine_.index;
  bool can_be_refused = on_admission != nullptr;
  const bool goes_whole =
      can_be_refused && !caller.waits_forever() && !index.limiter.never_holds_up_inserts();
  const auto publish_admitted = [&](u64 booked_ahead) {
    size_t count;
    const Need need = admit(caller, can_be_refused, booked_ahead, count);
    if (need.count) return need;
    if (!goes_whole) count = std::min(count, kPublishedAtOnce);
    if (!earlier_.empty()) count = std::min(count, earlier_.front().end - published_);
    const size_t runs = std::min(count, cutter_.runs.size() - runs_published_);
    index.episodes.require(std::min(count, runs + environments()));
    index.selectors.require_column_for(next_priorities().data(),
                                       count ? next_priorities().size() : 0);
    index.order.require(static_cast<u32>(count), static_cast<u32>(runs));
    if (std::exchange(can_be_refused, false)) on_admission();

    room_.link_added(cutter_);
    engine_.header.counters.short_episodes += std::exchange(cutter_.short_episodes, 0);
    publish(count, random);
    if (waiting_items() == 0) {
      cutter_.runs.clear();
      ranks_.clear();
      cutter_.item_count = published_ = runs_published_ = 0;
      room_.move_on(cutter_);
    }
    return Need{};
  };
  engine_.when_admitted(caller, kInserting, publish_admitted);
  while (waiting_items()) {
    if (on_admission) caller.wait_forever();
    engine_.between_pieces(caller);
    engine_.when_admitted(caller, kInserting, publish_admitted);
  }
}

void Stream::hold_steps(const Reach& reach) {
  Chunks& chunks = engine_.index.chunks;
  const u64 chunks_a_moment = (environments() >> engine_.header.rows.chunk_bits) + 1;
  const u64 usual = 4 * (engine_.memory.config.items.length + 1) * chunks_a_moment;
  const u32 apart =
      chunks.distance(chunks.of_row(reach.items.first), chunks.of_row(reach.newest_row));
  if (!cutter_.shares_chain() || apart <= usual) return chunks.add_items(reach);
  for (u32 row = reach.items.first; row < reach.items.end(); ++row) chunks.add_far_item(row);
}

// For some items of the run, of which the first is that environment's.
void Stream::join_episodes(const ItemRun& run, Span rows, u32 environment) {
  EpisodeCounter& counter = engine_.index.episodes;
  EpisodeToken* const tokens = episodes_.data() + environment;
  u32* const records = engine_.memory.item_episodes + rows.first;
  if (run.goes_across) {
    const u32 item_before = run.item_before + (rows.first - run.reach.items.first);
    const u32 followers = counter.follow(item_before, rows);
    for (u32 i = followers; i < rows.count; ++i) records[i] = counter.join(tokens[i], 1);
    return;
  }
  if (run.starts_episode && rows.first == run.reach.items.first) *tokens = {};
  std::fill_n(records, rows.count, counter.join(*tokens, rows.count));
}

// Under the lock: inserts that many of the waiting items, whose steps the stream still holds.
void Stream::publish(size_t count, Random& random) {
  Index& index = engine_.index;
  const std::vector<double>& given = next_priorities();
  const bool by_environment = given.size() > 1;
  i64 key = engine_.header.counters.next_key;
  spans_.clear();
  item_priorities_.clear();
  for (size_t left = count; left;) {
    const ItemRun& run = cutter_.runs[runs_published_];
    const Span all = run.reach.items;
    const u32 taken = static_cast<u32>(std::min<size_t>(left, all.count - published_of_run_));
    const Span rows{all.first + published_of_run_, taken};
    const u32 environment = run.environment + published_of_run_ * run.goes_across;
    hold_steps({rows, run.reach.oldest_row, run.reach.newest_row});
    join_episodes(run, rows, environment);
    for (u32 i = 0; by_environment && i < taken; ++i)
      item_priorities_.push_back(given[environment + i * run.goes_across]);
    if (spans_.empty() || spans_.back().end() != rows.first) spans_.push_back({rows.first, 0});
    spans_.back().count += taken;
    keys_.push_back({key, taken, environment, run.goes_across});

    key += taken;
    left -= taken;
    published_of_run_ += taken;
    if (published_of_run_ < all.count) continue;
    published_of_run_ = 0;
    ++runs_published_;
  }
  const Priorities priorities = by_environment  ? Priorities{item_priorities_.data(), 1}
                                : given.empty() ? Priorities{}
                                                : Priorities{given.data(), 0};
  const u64* const ranks = ranks_.empty() ? nullptr : ranks_.data() + published_;
  index.publish({spans_.data(), static_cast<u32>(spans_.size()), static_cast<u32>(count),
                 priorities, Form::fitting, true, ranks},
                random);
  published_ += count;
  key_count_ += count;
  if (!earlier_.empty() && published_ == earlier_.front().end) earlier_.erase(earlier_.begin());
}

}  // namespace shmreplay
