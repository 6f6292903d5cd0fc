// What a caller hands to a stream.
#pragma once

#include "engine/cutter.hpp"
#include "engine/insert.hpp"

namespace shmreplay {

// A caller's values, step by step, before any compression.
struct Steps {
  Columns columns;              // of the leaves of fixed size
  const Blob* blobs = nullptr;  // one to a step, or none at all
  size_t count = 0;

  // Of that many values, from `first` on.
  u64 bytes(size_t first, size_t values) const {
    u64 total = 0;
    for (const Column& column : columns) total += values * column.bytes;
    for (size_t i = 0; blobs && i < values; ++i) total += blobs[first + i].bytes();
    return total;
  }
  bool is_long() const { return count >= kLongCallItems || bytes(0, count) >= kLongCopyBytes; }
};

// The observation with which one environment's episode ended, at a kRestart event.
struct FinalObservation {
  Steps steps;  // its columns, and the blob of the whole step
  size_t value;
  size_t event;
};

// Where the values of one step lie in a write.
struct BroughtStep {
  const Steps* steps = nullptr;
  size_t value = 0;
  const FinalObservation* final = nullptr;  // stands in for the leaves that it has

  const char* leaf(size_t number) const {
    const Column& column = steps->columns.first[number];
    for (const Column& other : final ? final->steps.columns : Columns{}) {
      if (other.offset == column.offset && other.bytes == column.bytes)
        return other.values + final->value * other.bytes;
    }
    return column.values + value * column.bytes;
  }
  const Blob& blob() const {
    return final ? final->steps.blobs[final->value] : steps->blobs[value];
  }
};

// A grid of events: a row of one for each environment, at each moment. `steps` has a value for each
// event, unless none brings a row.
struct StreamWrite {
  Steps steps;
  const u8* events = nullptr;
  size_t moments = 0;
  Priorities priorities = {};               // by environment
  CompressingBlobs* compressing = nullptr;  // in a table that compresses

  // For transitions.
  const float* rewards = nullptr;                         // by event
  const std::vector<FinalObservation>* finals = nullptr;  // one for each kRestart, in their order
  Steps firsts = {};  // by event, and laid out as `steps` is: what a kBegin starts with

  BroughtStep step(Brought brought, size_t event) const {
    if (brought == Brought::own) return {&steps, event};
    if (brought == Brought::first) return {&firsts, event};
    const auto is_before = [](const FinalObservation& final, size_t wanted) {
      return final.event < wanted;
    };
    return {&steps, event, &*std::lower_bound(finals->begin(), finals->end(), event, is_before)};
  }
};

// A row whose values have to be put together: they do not lie in a write's steps as a row has
// them.
struct AssembledRow {
  u32 row;
  BroughtStep step;
  u32 frame = 0, step_number = 0;  // with a stack_axis
};

}  // namespace shmreplay
