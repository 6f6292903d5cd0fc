// What to read of each item of a batch, and the one function that reads it.
#pragma once

#include <vector>

#include "steps/frames.hpp"
#include "storage/copy.hpp"
#include "storage/memory.hpp"

namespace shmreplay {

// The step from which a selection counts.
enum class Origin : u32 {
  item,     // the item's own
  horizon,  // n_step later, or its episode's last
  goal,     // a later one of its episode, drawn at random
};

// Which row an offset stands for. A transition's step lies between two, so an episode has one step
// fewer than it has rows.
enum class Pick : u32 {
  own,        // the row at that offset
  departure,  // the same, as the row whose link tells how the step ended
  arrival,    // the row after it, which has the step's action, reward and extras
};

// Some rows for each item.
struct Selection {
  Selection(Origin origin, std::vector<i32> offsets, Pick pick, bool zero_padding, u32 frames,
            u32 goal);

  u64 rows() const { return offsets.size() * frames; }

  Origin origin;
  std::vector<i32> offsets;  // in steps; from a horizon or a goal, just 0
  Pick pick;
  bool zero_padding;  // or an offset outside the episode gives the nearest step inside
  u32 frames;         // each step comes with the frames before it, oldest first
  u32 goal;           // which of the plan's, if it counts from one

  u32 back, ahead;  // how many links it may follow from an item's row, each way
  bool is_range;    // each offset is one more than the last
};

// What becomes of a selection's rows.
enum class Reading : u32 {
  leaf,                // their values of one leaf
  rows,                // their numbers, by which Python finds leaves of varying size
  mask,                // whether each offset lies inside the episode
  terminated,          // of departures
  truncated,           // likewise: the episode ended there, and did not terminate
  discounted_sum,      // of a float32 leaf, up to the horizon
  bootstrap_discount,  // at the horizon
  goal_offset,         // the steps up to the goal
};

struct Output {
  Reading reading = Reading::leaf;
  u32 selection = 0;
  u64 strips = 1;  // of each frame, for a stack: see FrameLayout
};

struct Plan {
  static constexpr double kUniform = -1;

  std::vector<Selection> selections;  // none if every output is a leaf of the item's own row
  std::vector<Output> outputs;
  std::vector<double> goals;  // for each, the discount of a geometric draw, or kUniform
  u32 n_step = 0;
  double discount = 1;
  bool reads_single_rewards = false;  // which summed items lack

  // For a plan that has the table's own horizon.
  void change_horizon(u32 other_n_step, double other_discount);
  // Throws unless the table's items reach all of it, and columns of these sizes can take it.
  void check(const Memory& memory, Columns columns) const;
};

// Fills a column for each of the plan's outputs, from items that are pinned. A column's bytes are
// those of one item. The seed is for the draw of goals. It needs no lock.
void read_batch(Memory& memory, const Plan& plan, const u32* items, size_t count, Columns columns,
                u64 seed);

// Makes a stack of each of that many runs of whole frames.
void join_in_place(const FrameLayout& layout, char* stacks, size_t count);

// Writes the rows of an item's first `count` steps. Returns how many of them it has.
u32 list_steps(const Memory& memory, u32 item, u32 count, u32* rows);

}  // namespace shmreplay
