#pragma once

#include "engine/cutter.hpp"
#include "engine/engine.hpp"

namespace shmreplay {

// Where one environment of a stream stands. It is this process's own, and a write advances a copy.
struct Environment {
  Cutter cutter;
  u32 first_row = 0;  // of the tail, unless that is empty
  u32 last_row = 0;   // the latest that was written
  // Rows of the environment's chain, counted from its first chunk.
  u32 written = 0, capacity = 0;
  u32 episode = 0;  // how many have ended
  // Transitions: where the next reward goes, among the last n_step. Otherwise: the number of the
  // next item's first step.
  u32 cursor = 0;

  u32 room() const { return capacity - written; }
  // The rows at the start of the chain that no later item will cover.
  u32 unneeded() const { return written - cutter.tail(); }
};

// The chunks that a stream holds: for each environment a chain, which has its tail and room for its
// next steps. All but first_chunk() and release() need the table's lock.
class Tails {
 public:
  Tails(Engine& engine, size_t environments);

  u32 first_chunk(size_t number) const { return chains_[number].first; }

  // Opens the leases. May throw Shortfall.
  void open();
  // Makes room for more rows. Allocator::require() comes first.
  void add_chunk(size_t number, Environment& environment);
  // Lets go of the chunks before the tail.
  void drop_unneeded(size_t number, Environment& environment);
  // Lets go of the chunks, and the blobs, after the latest step.
  void drop_unwritten(size_t number, Environment& environment);

  // Streams that follow each other in a process fill one chunk, however short they are. The first
  // leaves word of its last chunk, which the next goes on with if items still hold it.
  void leave_unfilled(size_t number, const Environment& environment);
  void resume_unfilled(size_t number, Environment& environment);

  void release() { leases_.clear(); }

 private:
  void record(size_t number);

  Engine& engine_;
  std::vector<Chain> chains_;
  std::vector<SpanLease> leases_;
};

}  // namespace shmreplay
