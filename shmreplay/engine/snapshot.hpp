// Taking a table's contents out, in a form that does not depend on its layout.
#pragma once

#include "engine/engine.hpp"

namespace shmreplay {

// The items, oldest first, field by field.
struct ItemFields {
  std::vector<i64> key;
  std::vector<double> priority;
  std::vector<u32> times_sampled;
  std::vector<u8> form;
  std::vector<u8> drawn_in_epoch;
  std::vector<u64> tie_rank;  // lower for the item that a heap takes first among equals
  // Sequenced tables: an item is `length` steps from step `start` on.
  std::vector<u32> start, length, anchor;
  std::vector<float> reward, bootstrap_discount;
  // Pairs, sorted by item. An item in none is an episode of its own.
  std::vector<u32> episode_item, episode;
};

// The table at one instant, as if nothing were claimed. Its rows stay pinned until they are
// released.
class Snapshot {
 public:
  Snapshot(Engine& engine, Caller& caller);

  // Lets go of the items that need no row from this one on.
  void release_before(size_t row_index);

  Counters counters;
  bool finished;
  ItemFields fields;
  std::vector<u32> rows;  // one to an item; in a sequenced table, the steps

 private:
  std::vector<u32> take(Caller& caller);
  void list_episodes(const std::vector<u32>& slots);
  void number_steps(const std::vector<u32>& slots);
  void plan_releases(const std::vector<u32>& slots);

  Engine& engine_;
  Pins pins_;
  std::vector<std::pair<u32, u32>> releases_;  // (rows needed, place among the pins), ascending
  size_t released_ = 0;
};

}  // namespace shmreplay
