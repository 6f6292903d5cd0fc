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
  future_observation,
  future_observation_stack,
  action,  // the row after the observation's holds the action that led to it
  reward,
  bootstrap_discount,
  future_offset,
};

inline bool is_stack(Source source) {
  return source == Source::observation_stack || source == Source::next_observation_stack ||
         source == Source::future_observation_stack;
}

struct Origin {
  Source source;
  u64 stretches;  // of each frame, for a stack: see FrameLayout
};

// Writes each item's rows from starts[i] on.
void list_rows(const Memory& memory, const u32* slots, size_t count, const u64* starts, u32* rows);
// Writes the table's window length of rows for each item, with 0 for padding.
void list_windows(const Memory& memory, const u32* slots, size_t count, u32* rows);

// Writes the frame_stack rows of the observation at that place of a run. 0 is zero padding.
void list_stack(const StepWalker& walker, const ItemShape& shape, u32 first_row, u32 place,
                u32* rows);
// Writes the rows at `width` places of each item's run. A place before the run gives the row that
// pads a stack, and one after it gives 0.
void list_places(const Memory& memory, const u32* slots, size_t count, const i64* places,
                 size_t width, u32* rows);

// Arrays that receive the rows of a batch of transitions.
struct TransitionRows {
  u32* observation;       // frame_stack to an item; 0 is zero padding
  u32* next_observation;  // likewise
  u32* action;
};

void list_transitions(const Memory& memory, const u32* slots, size_t count,
                      const TransitionRows& into);

// Fills each column with the leaf of a batch that its origin names. A column's bytes are those of
// one item. The seed is for the draw of future observations.
void copy_batch(Memory& memory, const u32* slots, size_t count, Columns columns,
                const Origin* origins, u64 seed);

}  // namespace shmreplay
