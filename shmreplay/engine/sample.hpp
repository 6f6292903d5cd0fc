// Waiting for a batch, and finding the rows of the items in it.
#pragma once

#include "engine/engine.hpp"

namespace shmreplay {

struct Request {
  size_t count;
  bool piecewise;     // take fewer if the whole batch could never come
  bool fitting_only;  // refuse, rather than draw, a foreign item
};

// Draws into an empty hold, which then tells how many items there are.
void sample(Engine& engine, Caller& caller, Random& random, const Request& request,
            const Infos& infos, Pins& pins);

// Draws the whole batch if that needs no wait and can meet no foreign item. Otherwise, nothing.
void sample_if_ready(Engine& engine, Caller& caller, Random& random, size_t count,
                     const Infos& infos, Pins& pins);

// These read pinned items of a sequenced table, and need no lock.

// Writes each item's rows from starts[i] on.
void list_rows(const Memory& memory, const u32* slots, size_t count, const u64* starts, u32* rows);

// Arrays that receive the parts of a batch of transitions.
struct TransitionRows {
  u32* observation;       // frame_stack to an item; 0 is zero padding
  u32* next_observation;  // likewise
  u32* action;            // the row after the observation's holds the action that led to it
  float* reward;
  float* bootstrap_discount;
};

void list_transitions(const Memory& memory, const u32* slots, size_t count, u32 frame_stack,
                      bool zero_padding, const TransitionRows& into);

}  // namespace shmreplay
