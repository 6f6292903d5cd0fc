// A table's contents in a form that does not depend on its layout: taking them out, and putting
// them in.
#pragma once

#include "engine/insert.hpp"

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

// The table at one instant. Its rows stay pinned until they are released.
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
  struct Copy;
  void take(Caller& caller, Copy& copy);
  void number_steps(const std::vector<u32>& slots);

  Engine& engine_;
  Pins pins_;
  std::vector<std::pair<u32, u32>> releases_;  // (rows needed, place in the hold), ascending
  size_t released_ = 0;
};

// Builds new contents beside the old, and swaps them in at once. Destroying it before commit()
// leaves the table as it was.
class Loader {
 public:
  explicit Loader(Engine& engine);

  // Best effort: allocates the memory for that many rows in all. Another thread may be adding rows.
  void allocate(u64 row_count) const;
  // Adds rows: one to an item; in a sequenced table, the steps.
  void add_rows(Caller& caller, const Payload& payload);
  // Keys must be distinct. The counters' sizes, links and next key are ignored.
  void commit(Caller& caller, Random& random, const ItemFields& fields, Counters counters);

 private:
  void check(const ItemFields& fields) const;
  void describe_items(const ItemFields& fields, const u32* slots, size_t first, size_t count,
                      u8 epoch_mark);

  Engine& engine_;
  Pins pins_;        // in a sequenced table, first a slot that holds all the steps
  u64 rows_before_;  // in use when the load began
  std::vector<u32> rows_;
  u32 last_row_ = 0;
};

}  // namespace shmreplay
