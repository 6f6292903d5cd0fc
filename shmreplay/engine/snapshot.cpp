#include "engine/snapshot.hpp"

#include "engine/listing.hpp"

namespace shmreplay {
namespace {

// What a pinned item can still change, and so must be read at the instant.
struct Changing {
  double priority;
  u32 times_sampled;
  u8 epoch_mark;
};

// Which rows some runs cover, as stretches of consecutive steps. It takes time in proportion to
// the rows, however much the runs overlap. Pinned runs do not change, so it needs no lock.
class Stretches {
 public:
  Stretches(const Memory& memory, const std::vector<u32>& slots)
      : walker_(memory),
        steps_left_((memory.header.used[kChunks] + 1) << walker_.bits),
        chunk_before_(memory.header.used[kChunks] + 1) {
    std::vector<std::pair<u64, u32>> starts;  // (serial, chunk)
    std::vector<bool> is_start(chunk_before_.size());
    for (const u32 slot : slots) {
      const Run& run = memory.runs[slot];
      const u32 chunk = run.first >> walker_.bits;
      steps_left_[run.first] = std::max(steps_left_[run.first], run.length);
      if (!is_start[chunk]) starts.emplace_back(memory.chunks[chunk].serial, chunk);
      is_start[chunk] = true;
    }
    // Serials rise along a stream, so runs that reach a chunk are seen before those that start
    // there.
    std::sort(starts.begin(), starts.end());
    for (const auto& [serial, chunk] : starts) {
      if (!chunk_before_[chunk]) spread_from(chunk);
    }
  }

  // The next or the previous row of the stretch, or 0.
  u32 after(u32 row) const { return steps_left_[row] > 1 ? walker_.after(row) : 0; }
  u32 before(u32 row) const {
    if (walker_.place(row)) return steps_left_[row - 1] > 1 ? row - 1 : 0;
    const u32 chunk = chunk_before_[row >> walker_.bits];
    return chunk ? ((chunk + 1) << walker_.bits) - 1 : 0;
  }
  size_t row_limit() const { return steps_left_.size(); }

 private:
  void spread_from(u32 chunk) {
    u32 carried = 0;
    while (true) {
      for (u32 place = 0; place < walker_.chunk_rows(); ++place) {
        u32& left = steps_left_[chunk << walker_.bits | place];
        left = std::max(left, carried);
        carried = left ? left - 1 : 0;
      }
      if (carried == 0) return;
      const u32 next = walker_.chunks[chunk].next;
      chunk_before_[next] = chunk;
      chunk = next;
    }
  }

  const StepWalker walker_;
  std::vector<u32> steps_left_;    // by row: the most that any run has from there on
  std::vector<u32> chunk_before_;  // by chunk, where a run comes in from one
};

}  // namespace

Snapshot::Snapshot(Engine& engine, Caller& caller)
    : engine_(engine), pins_(engine.index.leases, Purpose::saving) {
  caller.let_threads_run();
  const std::vector<u32> slots = take(caller);
  list_episodes(slots);
  if (engine.memory.runs) {
    number_steps(slots);
  } else {
    rows = slots;
  }
  plan_releases(slots);
}

// Pins the items, fills in their own fields, and returns their slots.
std::vector<u32> Snapshot::take(Caller& caller) {
  const Memory& memory = engine_.memory;
  const u64& used = engine_.header.used[kSlots];
  std::vector<Changing> changing;  // by slot, like the stamps
  std::vector<u64> stamps;
  u8 epoch_mark = 0;
  // Filled, and so faulted in, before the lock is taken.
  const auto prepare = [&] {
    if (used < changing.size()) return;
    changing.resize(used + used / 8 + 1024);
    stamps.resize(memory.stamps ? changing.size() : 0);
  };
  const auto at_the_instant = [&] {
    if (used >= changing.size()) return false;
    counters = engine_.header.counters;
    counters.claimed = 0;
    finished = engine_.header.finished;
    epoch_mark = engine_.index.selectors.epoch_mark();
    engine_.index.live.for_each([&](u32 slot) {
      const Item& item = memory.items[slot];
      changing[slot] = {item.priority, memory.config.times_sampled(item), item.epoch_mark};
    });
    if (memory.stamps) std::copy_n(memory.stamps, used + 1, stamps.begin());
    return true;
  };
  Listing listing(engine_, &pins_);
  listing.run(caller, prepare, at_the_instant);
  caller.let_threads_run();

  const size_t count = listing.slots.size();
  fields.key = std::move(listing.keys);
  fields.priority.resize(count);
  fields.times_sampled.resize(count);
  fields.form.resize(count);
  fields.drawn_in_epoch.resize(count);
  fields.tie_rank.resize(count);
  for (size_t i = 0; i < count; ++i) {
    const u32 slot = listing.slots[i];
    fields.priority[i] = changing[slot].priority;
    fields.times_sampled[i] = changing[slot].times_sampled;
    fields.form[i] = static_cast<u8>(memory.items[slot].form);
    fields.drawn_in_epoch[i] = changing[slot].epoch_mark == epoch_mark;
    fields.tie_rank[i] = stamps.empty() ? i : stamps[slot];
  }
  return std::move(listing.slots);
}

// The records of a pinned item's episodes stay as they are.
void Snapshot::list_episodes(const std::vector<u32>& slots) {
  const Memory& memory = engine_.memory;
  if (!engine_.index.episodes.in_use()) return;
  std::vector<u32> numbers(memory.header.used[kEpisodes] + 1);  // by record, from 1
  u32 episodes_seen = 0;
  for (u32 item = 0; item < slots.size(); ++item) {
    EpisodeCounter::walk(memory.episodes, memory.order[slots[item]].episode, [&](u32 record) {
      if (!memory.episodes[record].id) return;
      if (!numbers[record]) numbers[record] = ++episodes_seen;
      fields.episode_item.push_back(item);
      fields.episode.push_back(numbers[record] - 1);
    });
  }
}

// Lists each row once, so that the steps of every item are consecutive.
void Snapshot::number_steps(const std::vector<u32>& slots) {
  constexpr u32 kUnnumbered = ~u32{0};
  const Stretches stretches(engine_.memory, slots);
  std::vector<u32> numbers(stretches.row_limit(), kUnnumbered);
  for (const u32 slot : slots) {
    const Run& run = engine_.memory.runs[slot];
    if (numbers[run.first] == kUnnumbered) {
      u32 row = run.first;
      while (stretches.before(row)) row = stretches.before(row);
      for (; row; row = stretches.after(row)) {
        numbers[row] = static_cast<u32>(rows.size());
        rows.push_back(row);
      }
    }
    fields.start.push_back(numbers[run.first]);
    fields.length.push_back(run.length);
    fields.anchor.push_back(run.anchor);
    fields.reward.push_back(run.reward);
    fields.bootstrap_discount.push_back(run.bootstrap_discount);
  }
}

void Snapshot::plan_releases(const std::vector<u32>& slots) {
  // 0 for an item that left while the listing went on.
  std::vector<u32> rows_needed(engine_.header.used[kSlots] + 1);
  for (u32 i = 0; i < slots.size(); ++i)
    rows_needed[slots[i]] = engine_.memory.runs ? fields.start[i] + fields.length[i] : i + 1;
  releases_.reserve(pins_.slots().size());
  for (u32 place = 0; place < pins_.slots().size(); ++place)
    releases_.emplace_back(rows_needed[pins_.slots()[place]], place);
  if (!std::is_sorted(releases_.begin(), releases_.end()))
    std::sort(releases_.begin(), releases_.end());
}

void Snapshot::release_before(size_t row_index) {
  while (released_ < releases_.size() && releases_[released_].first <= row_index) {
    pins_.release(releases_[released_].second);
    ++released_;
  }
  engine_.tidy();
}

}  // namespace shmreplay
