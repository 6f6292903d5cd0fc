#pragma once

#include <functional>

#include "storage/memory.hpp"

namespace shmreplay {

// Changes the mutable leaves of rows in place, so that each row changes whole.
//
// One row at a time, the lock's holder puts the new bytes in the journal, and makes the sequence
// odd, which is the commit. It then copies them to the row, as repair would, and makes it even.
// A journal of the old bytes would have to fetch them from memory, which takes a third longer.
// Readers take no lock, and wait for nobody. They copy, and then look at the sequence to see
// whether they must copy a row again: from the journal, if that row is being written.
class Rewrites {
 public:
  explicit Rewrites(Memory& memory) : memory_(memory), shared_(memory.header.rewrites) {}

  bool is_mutable(const Column& column) const {
    const RowShape& shape = memory_.header.rows;
    return column.offset < shape.bytes && column.offset >= shape.bytes - shape.mutable_bytes;
  }

  // Without the lock, before the first write(). False if the file system is full.
  [[nodiscard]] bool allocate_journal() const;
  // Without the lock: pauses while a reader that keeps losing to writers asks for it.
  void yield_to_readers() const;
  // Under the lock. Those leaves of the row become that value of each column.
  void write(u32 row, Columns columns, size_t value) const;
  void repair() const;

  // Does what gather() does, for columns of which some are mutable.
  void gather_whole(const u32* rows, size_t count, Columns columns, size_t first) const;

  // Reads that lie between two equal results have all seen each row the same.
  u64 sequence() const {
    std::atomic_thread_fence(std::memory_order_acquire);
    return shared_.sequence.load(std::memory_order_acquire);
  }
  // Calls attempt() until it returns true, and asks the writers to pause if it keeps failing.
  void insist(const std::function<bool()>& attempt) const;

 private:
  std::atomic<u64>& stamp(u32 row) const { return shared_.stamps[row % RewriteState::kStamps]; }
  char* mutable_part(u32 row) const;
  void expose_journal() const;
  void apply_journal(u64 sequence) const;
  bool try_to_read(u32 row, Columns columns, size_t value) const;

  Memory& memory_;
  RewriteState& shared_;
};

}  // namespace shmreplay
