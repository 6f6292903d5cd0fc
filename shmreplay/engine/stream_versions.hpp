#pragma once

#include "engine/engine.hpp"
#include "index/versions.hpp"

namespace shmreplay {

// The versions of the items that a piece of a stream's write completes. They are read without the
// lock, and each step once, however many windows share it. A table with no version reads none.
class StreamVersions {
 public:
  StreamVersions(Engine& engine, size_t environments);

  // Takes the piece's items, which have a run, an environment and an episode, once their rows are
  // written. Each environment's must follow those of the last piece.
  template <class Item>
  void read(const Item* items, size_t count) {
    if (!engine_.memory.versions) return;
    const VersionReader reader(engine_.memory);
    ranks_.resize(count);
    counted_floor_ = 0;
    for (size_t i = 0; i < count; ++i) {
      const Item& item = items[i];
      ranks_[i] = windows_.empty()
                      ? reader.of_run(item.run)
                      : slide(windows_[item.environment], reader, item.run, item.episode);
    }
  }
  // After a write that failed, whose items the next piece's do not follow.
  void forget();

  // Those of the items from `first` on, or null.
  const u64* from(size_t first) const { return ranks_.empty() ? nullptr : ranks_.data() + first; }

  // The limiter counts only fresh items: those that are not below the floor. Both need the lock.

  // How many of the last `count` items are fresh. Within a piece, `count` must not rise.
  size_t fresh_among_last(size_t count) { return floor() ? count_fresh(count) : count; }
  // How many of the last `count` items, from the first of them on, have only that many fresh ones.
  size_t items_with(size_t fresh, size_t count) const {
    return floor() ? count_items_with(fresh, count) : fresh;
  }

 private:
  // An environment's latest window.
  struct Window {
    SlidingLeast steps;
    u32 episode = 0;
    u32 last_row = 0;  // 0 if there is none
  };

  u64 floor() const { return engine_.header.counters.floor; }
  u64 slide(Window& window, const VersionReader& reader, const Run& run, u32 episode) const;
  size_t count_fresh(size_t count);
  size_t count_items_with(size_t fresh, size_t count) const;

  Engine& engine_;
  std::vector<Window> windows_;  // empty unless the table's windows overlap
  std::vector<u64> ranks_;
  // Under that floor, the items from `counted_first_` on have that many fresh ones.
  u64 counted_floor_ = 0;
  size_t counted_first_ = 0, counted_fresh_ = 0;
};

}  // namespace shmreplay
