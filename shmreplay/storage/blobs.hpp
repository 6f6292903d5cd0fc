#pragma once

#include "storage/memory.hpp"

namespace shmreplay {

// Which row has which blob of the arena. Changes need the table's lock, and open transactions of
// their own.
class Blobs {
 public:
  Blobs(Memory& memory, UndoLog& log);

  // 0 for a row that has none. Needs no lock if the row is pinned.
  u64 of(u32 row) const { return row <= memory_.used_and_exposed(kBlobRows) ? blobs_[row] : 0; }

  // Gives the row a new blob, in place of any that it has. May throw Shortfall.
  void allocate(u32 row, u64 bytes);
  [[gnu::noinline]] void release(Span rows);

  // For rows that are freed inside a transaction: release_queued() follows its commit.
  void queue_release(Span rows) {
    if (!arena.empty()) queued_.push_back(rows);
  }
  void release_queued() {
    if (queued_.empty()) return;
    for (const Span rows : queued_) release(rows);
    queued_.clear();
  }

  // For a forked child, which must not touch what a thread of its parent had queued.
  void forget_queued() { new (&queued_) std::vector<Span>; }

  // The arena's huge pages from which memory can be given back.
  std::vector<Arena::Bytes> unused_pages() const;
  void mark_hollow(Arena::Bytes pages, bool hollow);
  bool is_hollow(u64 offset) const;

  // For repair: releases the blobs of the rows for which in_use(row) is false.
  template <class InUse>
  void release_strays(InUse in_use) {
    for (u32 row = 1; row <= memory_.header.used[kBlobRows]; ++row) {
      if (blobs_[row] && !in_use(row)) release({row, 1});
    }
  }

  // Returns a fault or "".
  template <class InUse>
  std::string audit(InUse in_use) const {
    std::vector<u64> found;
    for (u32 row = 1; row <= memory_.header.used[kBlobRows]; ++row) {
      if (blobs_[row] && !in_use(row)) return "a free row holds a blob";
      if (blobs_[row]) found.push_back(blobs_[row]);
    }
    return audit_arena(std::move(found));
  }

  Arena arena;

 private:
  void require(Arena::Bytes bytes);
  std::string audit_arena(std::vector<u64> blobs) const;

  Memory& memory_;
  UndoLog& log_;
  u64* const blobs_;
  std::vector<Span> queued_;
};

}  // namespace shmreplay
