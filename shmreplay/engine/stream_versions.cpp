#include "engine/stream_versions.hpp"

namespace shmreplay {

StreamVersions::StreamVersions(Engine& engine, size_t environments) : engine_(engine) {
  const ItemShape& shape = engine.memory.config.items;
  const bool overlaps = shape.kind == ItemKind::windows && shape.stride < shape.length;
  if (engine.memory.versions && overlaps) windows_.resize(environments);
}

void StreamVersions::forget() {
  for (Window& window : windows_) window.last_row = 0;
}

// Within an episode, each window starts one stride after the last.
u64 StreamVersions::slide(Window& window, const VersionReader& reader, const Run& run,
                          u32 episode) const {
  SlidingLeast& steps = window.steps;
  const u64 start = steps.start() + engine_.memory.config.items.stride;
  if (window.last_row && window.episode == episode && start < steps.end()) {
    steps.start_at(start);
  } else {
    steps.restart(0);
    steps.push(reader.of_row(run.first));
    window.episode = episode;
    window.last_row = run.first;
  }
  while (steps.end() < steps.start() + run.length) {
    window.last_row = reader.walker.after(window.last_row);
    steps.push(reader.of_row(window.last_row));
  }
  return steps.least();
}

size_t StreamVersions::count_fresh(size_t count) {
  const size_t first = ranks_.size() - count;
  const auto fresh_between = [&](size_t begin, size_t end) {
    size_t fresh = 0;
    for (size_t i = begin; i < end; ++i) fresh += ranks_[i] >= floor();
    return fresh;
  };
  if (counted_floor_ == floor()) {
    counted_fresh_ -= fresh_between(counted_first_, first);
  } else {
    counted_fresh_ = fresh_between(first, ranks_.size());
  }
  counted_floor_ = floor();
  counted_first_ = first;
  return counted_fresh_;
}

size_t StreamVersions::count_items_with(size_t fresh, size_t count) const {
  const u64* const ranks = ranks_.data() + ranks_.size() - count;
  for (size_t i = 0; i < count; ++i) {
    if (ranks[i] < floor()) continue;
    if (fresh == 0) return i;
    --fresh;
  }
  return count;
}

}  // namespace shmreplay
