// The copy loops between callers' arrays, one to a leaf, and rows, which hold their leaves
// together.
#pragma once

#include <vector>

#include "common/basics.hpp"

namespace shmreplay {

// One leaf of a row, and a C-contiguous array of values for it.
struct Column {
  u64 offset;
  u64 bytes;
  char* values;
};

struct Columns {
  const Column* first = nullptr;
  size_t count = 0;

  const Column* begin() const { return first; }
  const Column* end() const { return first + count; }
};

// Row 0 stands for padding, and reads as zeros.
struct RowArray {
  char* data;
  u64 row_bytes;
  u32 first_row;
  u64 bytes_in_use;

  char* address(u32 row) const { return data + (row - first_row) * row_bytes; }
};

// Value first + i of each column becomes that leaf of rows[i].
void gather(const RowArray& array, const u32* rows, size_t count, Columns columns,
            size_t first = 0);
// For rows that are about to be gathered, if they are short and unlikely to be in the cache.
void fetch_rows(const RowArray& array, const u32* rows, size_t count);
// That leaf of rows[i] becomes value first + i of each column. Row 0 is passed over.
void scatter(const RowArray& array, const u32* rows, size_t count, Columns columns, size_t first);
// The same for rows that follow each other.
void scatter(const RowArray& array, Span rows, Columns columns, size_t first);

// The variable-size data of one row, in pieces that are stored at multiples of kAlignment.
class Blob {
 public:
  static constexpr u64 kAlignment = 16;

  struct Piece {
    const void* data;
    u64 offset, bytes;
    bool is_array;  // of numbers, which may be compressed
  };

  explicit Blob(size_t pieces = 0) { pieces_.reserve(pieces); }

  void add(const void* data, u64 bytes, bool is_array) {
    pieces_.push_back({data, round_up(bytes_, kAlignment), bytes, is_array});
    bytes_ = pieces_.back().offset + bytes;
  }

  u64 bytes() const { return bytes_; }
  const std::vector<Piece>& pieces() const { return pieces_; }
  void write(char* destination) const;

 private:
  std::vector<Piece> pieces_;
  u64 bytes_ = 0;
};

}  // namespace shmreplay
