#pragma once

#include "storage/allocator.hpp"
#include "storage/blobs.hpp"

namespace shmreplay {

// How many chunks a run has steps in.
inline u32 chunks_reached(const Run& run, u32 chunk_bits) {
  return ((run.first + run.length - 1) >> chunk_bits) - (run.first >> chunk_bits) + 1;
}

// Follows a stream's steps from row to row. Needs no lock, for rows that a pin or a stream holds.
struct StepWalker {
  const Chunk* chunks;
  u32 bits;  // a row's number is its chunk's << bits, plus its place in the chunk

  explicit StepWalker(const Memory& memory)
      : chunks(memory.chunks), bits(memory.header.rows.chunk_bits) {}

  u32 chunk_rows() const { return u32{1} << bits; }
  u32 place(u32 row) const { return row & (chunk_rows() - 1); }

  u32 after(u32 row) const { return place(row + 1) ? row + 1 : chunks[row >> bits].next << bits; }
  // The row that is `steps` later.
  u32 after(u32 row, u32 steps) const {
    while (place(row) + steps >= chunk_rows()) {
      steps -= chunk_rows() - place(row);
      row = chunks[row >> bits].next << bits;
    }
    return row + steps;
  }

  // Writes the numbers of `count` rows, from `row` on.
  void list(u32 row, u32 count, u32* rows) const {
    while (true) {
      const u32 here = std::min(count, chunk_rows() - place(row));
      for (u32 i = 0; i < here; ++i) rows[i] = row + i;
      if (here == count) return;
      rows += here;
      count -= here;
      row = chunks[row >> bits].next << bits;
    }
  }
};

// Consecutive chunks of a stream, which its writer holds.
struct Chain {
  u32 first = 0, last = 0, count = 0;

  Span as_span() const { return {first, count}; }
};

// The chunks of a sequenced table, each of which is freed with the last run or chain that holds it.
// All counts are derived. Needs the table's lock. Blobs::release_queued() follows a release.
class Chunks {
 public:
  Chunks(Memory& memory, Blobs& blobs)
      : allocator(memory, kChunks), header_(memory.header), chunks_(memory.chunks), blobs_(blobs) {}

  // Adds a new chunk to the end. Allocator::require() comes first.
  void extend(Chain& chain) {
    const u32 chunk = allocator.take(1).first;
    chunks_[chunk] = {++header_.chunks_issued, 0, 1, 0, 0, 0};
    if (chain.count) {
      chunks_[chain.last].next = chunk;
    } else {
      chain.first = chunk;
    }
    chain.last = chunk;
    ++chain.count;
  }
  // Each is for a chain that its lease no longer lists. Returns the chunk after the last.
  [[gnu::noinline]] u32 release_chain(Span chain);
  void hold_chain(Span chain);

  // An item's run holds its chunks from add_run() to drop_run(), which takes its first chunk.
  void add_run(const Run& run) {
    add_run(run.first >> header_.rows.chunk_bits, chunks_reached(run, header_.rows.chunk_bits));
  }
  void add_run(u32 start, u32 reach) {
    ++chunks_[start].starters;
    if (reach > chunks_[start].reach) reach_further(start, reach);
  }
  void drop_run(u32 start) {
    if (--chunks_[start].starters) return;
    release_chain({start, std::exchange(chunks_[start].reach, 0)});
  }

  bool is_held(u32 chunk) const { return chunks_[chunk].holders != 0; }

  // Repair calls forget_holders(), adds every run and chain again, and calls find_unheld().
  void forget_holders();
  void find_unheld();
  // Checks the counts against all the runs and chains that there are. Returns a fault or "".
  std::string audit(const std::vector<Run>& runs, const std::vector<Span>& chains) const;

  Allocator allocator;

 private:
  u32 used() const { return static_cast<u32>(header_.used[kChunks]); }
  [[gnu::noinline]] void reach_further(u32 start, u32 reach);

  Header& header_;
  Chunk* const chunks_;
  Blobs& blobs_;
};

}  // namespace shmreplay
