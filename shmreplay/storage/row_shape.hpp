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

struct RowShape {
  u64 bytes;
  u32 chunk_bits;  // a chunk has 2^chunk_bits rows; 0 in a plain table
  u32 unused;
  VersionLeaf version;

  bool operator==(const RowShape& other) const {
    return std::memcmp(this, &other, sizeof other) == 0;
  }
};

}  // namespace shmreplay
