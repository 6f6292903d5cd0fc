#pragma once

#include "engine/frames.hpp"
#include "engine/stream_write.hpp"

namespace shmreplay {

// What a stream knows of observations that come stacked already, in a table with a stack_axis.
//
// A row holds one frame. So an observation takes one row if it continues the stack before it, and
// otherwise a row for each frame, less those that an episode's padding supplies. The rows are
// described in data/transition_layout.py.
class Stacks {
 public:
  // The columns are those of a row: a write's, with frames for stacks, and then the step's number.
  // Each of a write's columns has its frames' count of stretches, or 0 if it is not stacked.
  Stacks(const ItemShape& shape, size_t environments, std::vector<Column> row_columns,
         const std::vector<u64>& stretches);

  // Throws unless the steps have the columns of a write.
  void check(const Steps& steps) const;

  // A piece is first measured. Each environment's observations come in their order.
  void begin_piece();
  u32 measure(size_t environment, const BroughtStep& step, bool starts_episode);

  // It is then cut, one environment after another.
  void begin_cut(size_t environment);
  // Counts the next observation that was measured, and returns how many rows it takes.
  u32 take_observation(size_t environment, bool starts_episode);
  u32 step_number(size_t environment) const { return tracks_[environment].advanced.step_number; }
  // Returns the rows of the oldest of that many steps, which its item is done with.
  u32 leave_step(size_t environment, u32 pending);

  // Once its steps are the stream's: remembers the stacks that the next ones must continue.
  void keep_piece();

  Columns row_columns() const { return {row_columns_.data(), row_columns_.size()}; }
  // Writes that column's value for the row.
  void assemble(const AssembledRow& row, size_t column, char* value) const;
  // How many observations in mid-episode have not continued their stack.
  u64 breaks() const { return breaks_; }

 private:
  struct Leaf {
    size_t column;
    FrameLayout layout;
    ShiftCheck shift;
    std::vector<char> latest;  // a stack for each environment
  };
  struct Numbers {
    u32 step_number = 0;           // of the latest observation; it may wrap around
    std::vector<u32> whole_steps;  // those kept whole that have no item yet, oldest first
  };
  struct Track {
    Numbers kept, advanced;
    // Of the piece.
    BroughtStep newest;
    std::vector<u32> rows;  // by observation
    size_t taken = 0;
  };

  bool continues(size_t environment, const BroughtStep& step) const;
  u32 count_padding(const Leaf& leaf, const char* stack) const;

  const u32 frames_;
  const bool zero_padding_;
  const std::vector<Column> row_columns_;
  std::vector<FrameLayout> layouts_;  // by column of a write; one frame if it is not stacked
  std::vector<Leaf> leaves_;
  std::vector<Track> tracks_;
  u64 breaks_ = 0, breaks_in_piece_ = 0;
};

}  // namespace shmreplay
