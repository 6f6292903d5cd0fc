// Finding and copying the rows of pinned items. None of this needs the lock.
#pragma once

#include "engine/engine.hpp"

namespace shmreplay {

// Where a leaf of a batch comes from.
enum class Source : u32 {
  row,     // a plain item's own
  window,  // each step of a window
  mask,    // whether a window has that step
  observation,
  observation_stack,
  next_observation,
  next_observation_stack,
  action,  // the row after the observation's holds the action that led to it
  reward,
  bootstrap_discount,
};

// Writes each item's rows from starts[i] on.
void list_rows(const Memory& memory, const u32* slots, size_t count, const u64* starts, u32* rows);
// Writes the table's window length of rows for each item, with 0 for padding.
void list_windows(const Memory& memory, const u32* slots, size_t count, u32* rows);

// Arrays that receive the rows of a batch of transitions.
struct TransitionRows {
  u32* observation;       // frame_stack to an item; 0 is zero padding
  u32* next_observation;  // likewise
  u32* action;
};

void list_transitions(const Memory& memory, const u32* slots, size_t count,
                      const TransitionRows& into);

// Fills each column with the leaf of a batch that its source names. A column's bytes are those of
// one item.
void copy_batch(Memory& memory, const u32* slots, size_t count, Columns columns,
                const Source* sources);

}  // namespace shmreplay
