#pragma once

#include <utility>
#include <vector>

#include "storage/undo_log.hpp"

namespace shmreplay {

// The allocator for variable-size data: free lists by size class, and neighbours merged on release,
// so that every call takes constant time and the arena does not fragment with age.
//
// A blob is named by the offset of its bytes, which is never 0. Changes need the table's lock and
// an open transaction. A transaction either allocates or releases: bytes written to a block that it
// had also released could not be rolled back.
class Arena {
 public:
  static constexpr u32 kStepBits = 4;  // 16 size classes to each power of two
  static constexpr u32 kClasses = 48 << kStepBits;

  struct Shared {
    u64 top;        // no block lies at or above it
    u64 last_size;  // of the block that ends at top
    u64 live_bytes;
    u64 occupied[kClasses / 64];  // one bit for each list that has a block
    u64 heads[kClasses];
  };

  struct Bytes {
    u64 begin, end;
  };

  Arena(Shared& shared, char* data, UndoLog& log) : shared_(shared), data_(data), log_(log) {}

  // The bytes that allocate(bytes) would hand out or write. The caller backs them first.
  Bytes touched_by(u64 bytes) const;
  u64 allocate(u64 bytes);
  void release(u64 blob);

  // The insides of the free blocks of about that size or more. Nothing is kept in them.
  std::vector<Bytes> gaps(u64 least_bytes) const;

  bool empty() const { return shared_.top == 0; }
  // Safe without the lock for a blob that is pinned.
  u64 length(u64 blob) const { return header(blob).next; }
  static u64 length(const char* data, u64 blob) { return header_in(data, blob).next; }
  // A word that its owner may keep with a blob. It means nothing until it is set.
  static u64 tag(const char* data, u64 blob) { return header_in(data, blob).previous; }
  void set_tag(u64 blob, u64 tag) { log_.set_in_arena(header(blob).previous, tag); }

  // With its header.
  Bytes block_of(u64 blob) const { return {blob - sizeof(Header), blob + length(blob)}; }

  // Checks every block and list against the blobs in use, given in order. Returns a fault or "".
  std::string audit(const std::vector<u64>& blobs) const;

 private:
  struct Header {
    u64 size;           // with this header; bit 0 is set while the block is free
    u64 previous_size;  // of the block before it in memory
    u64 next;           // in its free list; the blob's length while it is in use
    u64 previous;       // in its free list; the tag while it is in use
  };
  static constexpr u64 kFree = 1;

  static u64 block_size(u64 bytes) { return round_up(bytes + sizeof(Header), sizeof(Header)); }
  static u32 size_class(u64 size);

  Header& header(u64 blob) const { return reinterpret_cast<Header*>(data_ + blob)[-1]; }
  static const Header& header_in(const char* data, u64 blob) {
    return reinterpret_cast<const Header*>(data + blob)[-1];
  }
  u64 find(u64 size) const;
  void enlist(u64 blob, u64 size);
  void delist(u64 blob);

  Shared& shared_;
  char* const data_;
  UndoLog& log_;
};

}  // namespace shmreplay
