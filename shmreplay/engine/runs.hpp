// Lining up the steps of a sequenced table as runs: unbroken steps of one episode.
#pragma once

#include <vector>

#include "engine/engine.hpp"

namespace shmreplay {

// The table at one instant, in 8 bytes a step. Its items are numbered from 1, oldest first. A
// transition counts as the step in its observation's row.
struct Runs {
  std::vector<u32> item_numbers;  // by row, or 0
  std::vector<i64> key_offsets;   // an item's key is its number plus one of these,
  std::vector<u32> key_starts;    // each of which holds from this number on
  std::vector<u32> line;          // the rows of all runs, end to end
  std::vector<u32> starts;        // of each run in the line
  std::vector<u32> uncut_starts;  // the same, but for a run that goes on from the one before
  bool has_sums = false;          // some items are of Form::summed
};

// A longer run is cut where an item begins past a multiple of `most_steps`.
Runs list_runs(Engine& engine, Caller& caller, u32 most_steps);

}  // namespace shmreplay
