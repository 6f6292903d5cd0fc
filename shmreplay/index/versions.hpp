// Reading the versions of items from their rows. None of this needs the lock.
#pragma once

#include <deque>
#include <limits>

#include "storage/chunks.hpp"

namespace shmreplay {

// Versions and floors are kept as ranks, which compare as they do. No rank is below 0, so that is
// the floor of a table that has none.
constexpr u64 rank_of(i64 version) {
  return static_cast<u64>(version) ^ u64 { 1 } << 63;
}
constexpr i64 version_of(u64 rank) { return static_cast<i64>(rank ^ u64{1} << 63); }
// The rank of an item that has no version. It is below no floor.
constexpr u64 kNeverExpires = ~u64{0};

// Of the integer at that address.
inline u64 read_rank(const VersionLeaf& leaf, const char* value) {
  u64 bits = 0;
  std::memcpy(&bits, value, leaf.bytes);
  if (!leaf.is_signed)
    return rank_of(static_cast<i64>(std::min<u64>(bits, std::numeric_limits<i64>::max())));
  const u32 unused_bits = 64 - 8 * leaf.bytes;
  return rank_of(static_cast<i64>(bits << unused_bits) >> unused_bits);
}

// For rows that the caller pins or holds.
class VersionReader {
 public:
  explicit VersionReader(Memory& memory)
      : walker(memory),
        config_(memory.config),
        leaf_(memory.header.rows.version),
        rows_(memory.row_array()) {}

  u64 of_row(u32 row) const {
    return leaf_.bytes ? read_rank(leaf_, rows_.address(row) + leaf_.offset) : kNeverExpires;
  }

  // A transition's is its first step's. Any other run's is the least of its steps'.
  u64 of_run(const Run& run) const {
    if (config_.items.kind == ItemKind::transitions) {
      // The row after the observation's holds the step's action and extras.
      const u32 step = config_.version_is_observed ? run.anchor : run.anchor + 1;
      return of_row(walker.after(run.first, std::min(step, run.length - 1)));
    }
    u64 least = of_row(run.first);
    for (u32 row = run.first, step = 1; step < run.length; ++step) {
      row = walker.after(row);
      least = std::min(least, of_row(row));
    }
    return least;
  }

  const StepWalker walker;

 private:
  const EngineConfig& config_;
  const VersionLeaf leaf_;
  const RowArray rows_;
};

// The least rank in a window that slides along steps, in constant time a step on average.
class SlidingLeast {
 public:
  // The window covers the steps numbered from start() up to end().
  u64 start() const { return start_; }
  u64 end() const { return end_; }
  u64 least() const { return rising_.front().rank; }

  // Empties the window, and puts it at that step.
  void restart(u64 step) {
    rising_.clear();
    start_ = end_ = step;
  }
  // Lets go of the steps before this one, which must not lie beyond end().
  void start_at(u64 step) {
    start_ = step;
    while (!rising_.empty() && rising_.front().step < step) rising_.pop_front();
  }
  // Takes in the step at end().
  void push(u64 rank) {
    while (!rising_.empty() && rising_.back().rank >= rank) rising_.pop_back();
    rising_.push_back({end_++, rank});
  }

 private:
  struct Candidate {
    u64 step, rank;
  };

  std::deque<Candidate> rising_;  // the steps whose rank is below that of every later one
  u64 start_ = 0, end_ = 0;
};

}  // namespace shmreplay
