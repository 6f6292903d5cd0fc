// What a signature fixes about rows. This is part of the shared layout: see layout.hpp.
#pragma once

#include "common/basics.hpp"

namespace shmreplay {

// Where a row keeps the integer that `version=` names. It is neither compressed nor mutable.
struct VersionLeaf {
  u64 offset;
  u32 bytes;  // 0 if the table has no version
  u32 is_signed;
};

constexpr u64 kMostMutableBytes = 64 << 20;  // of one row, which is written under the lock

struct RowShape {
  u64 bytes;
  u32 chunk_bits;     // a chunk has 2^chunk_bits rows; 0 in a plain table
  u32 packed_leaves;  // of fixed size, and compressed: they lie in the stored blob, not in the row
  VersionLeaf version;
  u64 mutable_bytes;  // the end of the row, which holds the mutable leaves
  u64 side_by_side;   // 1 if a stream's environments share its chunks
  u64 listed_pieces;  // bit n: `compress=` names piece n of a plain blob; the last is for all later
  u64 jpeg_formats = 0;  // which packed leaves are JPEG, and how: see name_jpeg_formats()

  bool operator==(const RowShape& other) const {
    return std::memcmp(this, &other, sizeof other) == 0;
  }
};

}  // namespace shmreplay
