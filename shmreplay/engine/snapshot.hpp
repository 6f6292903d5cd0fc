// Taking a table's contents out, in a form that does not depend on its layout.
#pragma once

#include <vector>

#include "engine/engine.hpp"

namespace shmreplay {

// The items, oldest first, field by field. One that the table has no column for is empty.
struct ItemFields {
  std::vector<i64> key;
  std::vector<u32> times_sampled;
  std::vector<double> priority;
  std::vector<u8> form;
  std::vector<u8> drawn_in_epoch;
  std::vector<u64> tie_rank;  // lower for the item that a heap takes first among equals
  std::vector<u64> age;       // how many items were inserted after it
  std::vector<u32> step;      // in a sequenced table, the number of its own
  std::vector<u32> length;    // of an episode's item
  // Pairs, sorted by item. An item in none is an episode of its own. If each item is in just one,
  // `episode_item` is empty.
  std::vector<u32> episode_item, episode;
};

enum Ending : u8 { kGoesOn, kTerminated, kTruncated };

// The facts of a sequenced table's steps.
struct StepFields {
  static constexpr i32 kNone = -1;

  std::vector<i32> next;      // a higher number
  std::vector<i32> previous;  // a lower one: of the frame before, in a table with stacks
  std::vector<u8> ending;     // on an episode's last step
  std::vector<i64> id;        // lasts for as long as the step is in this table
};

// The table at one instant, as if nothing were claimed. Its rows stay pinned until they are
// released.
class Snapshot {
 public:
  Snapshot(Engine& engine, Caller& caller);

  // Lets go of what needs no row from this one on.
  void release_before(size_t row_index);

  Counters counters;
  bool finished;
  LoadedSteps loaded_steps;
  ItemFields fields;
  StepFields steps;
  std::vector<u32> rows;  // one to an item; in a sequenced table, the steps

 private:
  std::vector<u32> take(Caller& caller);
  void hold_all_rows();
  void list_episodes(std::vector<u32> heads, const std::vector<Episode>& records,
                     const std::vector<EpisodeLinks>& links);
  void number_steps(const std::vector<u32>& items);
  template <class LastRow>
  void plan_releases(const std::vector<u32>& items, LastRow last_row_of);

  Engine& engine_;
  Hold hold_;
  u32 row_limit_ = 0;             // above every row that was in use
  u32 entry_bits_ = 0;            // entry n of the hold has the rows from n << entry_bits_ on
  std::vector<u32> rows_needed_;  // by entry: until which of `rows` it must be held
};

// Whether the link from an item's last step to a row that is held joins two windows, or two parts
// of an episode. It may be stale, unless it leads to the next row of its chain, or both rows are
// still those of the latest load.
bool adjoins(const Memory& memory, const LoadedSteps& loaded, u32 row, u32 next);

// The oldest `most` keys or the newest, oldest first.
std::vector<i64> list_keys(Engine& engine, Caller& caller, size_t most, bool newest);

}  // namespace shmreplay
