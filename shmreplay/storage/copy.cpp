#include "storage/copy.hpp"

#include <algorithm>

namespace shmreplay {
namespace {

constexpr u64 kCacheLine = 64;
// Short rows go in tiles, leaf by leaf. Long ones go one by one, in the order of their bytes.
constexpr u64 kShortRowBytes = 1024;
// A gather's tile is small, so that its prefetches come evenly and not in bursts.
constexpr size_t kGatherTile = 4, kScatterTile = 32, kRowsAhead = 16;
// For a leaf longer than this, memcpy alone is faster than copy_and_fetch.
constexpr u64 kLongestFetchedBytes = 8192;
constexpr u64 kPrefetchedBytes = 256;

template <u64 kBytes>
struct Exactly {
  void operator()(char* to, const char* from, u64) const { std::memcpy(to, from, kBytes); }
};

// For kBytes to twice as many: two moves that overlap.
template <u64 kBytes>
struct AtLeast {
  void operator()(char* to, const char* from, u64 bytes) const {
    std::memcpy(to, from, kBytes);
    std::memcpy(to + bytes - kBytes, from + bytes - kBytes, kBytes);
  }
};

struct AnySize {
  void operator()(char* to, const char* from, u64 bytes) const { std::memcpy(to, from, bytes); }
};

// Chooses the copy once for a whole loop.
template <class Loop>
[[gnu::always_inline]] inline void with_copy_for(u64 bytes, Loop loop) {
  if (bytes > 128) return loop(AnySize{});
  if (bytes > 64) return loop(AtLeast<64>{});
  if (bytes > 32) return loop(AtLeast<32>{});
  if (bytes > 16) return loop(AtLeast<16>{});
  if (bytes > 8) return loop(AtLeast<8>{});
  if (bytes == 8) return loop(Exactly<8>{});
  if (bytes > 4) return loop(AtLeast<4>{});
  if (bytes == 4) return loop(Exactly<4>{});
  if (bytes > 1) return loop(AtLeast<2>{});
  if (bytes == 1) return loop(Exactly<1>{});
}

void prefetch_rows(const RowArray& array, const u32* rows, size_t count) {
  const u64 bytes = std::min(array.row_bytes, kPrefetchedBytes);
  for (size_t i = 0; i < count; ++i) {
    if (!rows[i]) continue;
    const char* const row = array.address(rows[i]);
    for (u64 at = 0; at < bytes; at += kCacheLine) fetch_ahead(row + at);
    fetch_ahead(row + bytes - 1);
  }
}

// Copies a long leaf while it fetches the same leaf of the next row. The processor's own prefetcher
// would start anew at each row, and at each page within it.
#ifdef __x86_64__
[[gnu::target_clones("avx2", "default")]]
#endif
void copy_and_fetch(char* to, const char* from, u64 bytes, const char* next) {
  using Half = char __attribute__((vector_size(kCacheLine / 2), aligned(1), may_alias));
  const auto copy_line = [&](u64 at) __attribute__((always_inline)) {
    reinterpret_cast<Half*>(to + at)[0] = reinterpret_cast<const Half*>(from + at)[0];
    reinterpret_cast<Half*>(to + at)[1] = reinterpret_cast<const Half*>(from + at)[1];
  };
  copy_line(0);
  for (u64 at = -reinterpret_cast<std::uintptr_t>(to) % kCacheLine; at + kCacheLine < bytes;
       at += kCacheLine) {
    fetch_ahead(next + at);
    copy_line(at);
  }
  copy_line(bytes - kCacheLine);
}

}  // namespace

void gather(const RowArray& array, const u32* rows, size_t count, Columns columns, size_t first) {
  if (columns.count == 0 || array.row_bytes == 0) return;
  const bool short_rows = array.row_bytes <= kShortRowBytes;
  const size_t tile = short_rows ? kGatherTile : 1, ahead = short_rows ? kRowsAhead : 2;
  prefetch_rows(array, rows, std::min(count, ahead));
  for (size_t begin = 0; begin < count; begin += tile) {
    const size_t end = std::min(count, begin + tile);
    if (const size_t next = begin + ahead; next < count)
      prefetch_rows(array, rows + next, std::min(count - next, tile));
    const bool next_row_follows = !short_rows && end < count && rows[begin] && rows[end];
    for (const Column column : columns) {
      if (next_row_follows && column.bytes > kPrefetchedBytes &&
          column.bytes <= kLongestFetchedBytes) {
        copy_and_fetch(column.values + (first + begin) * column.bytes,
                       array.address(rows[begin]) + column.offset, column.bytes,
                       array.address(rows[end]) + column.offset);
        continue;
      }
      with_copy_for(column.bytes, [=](auto copy) {
        for (size_t i = begin; i < end; ++i) {
          char* const value = column.values + (first + i) * column.bytes;
          if (rows[i]) {
            copy(value, array.address(rows[i]) + column.offset, column.bytes);
          } else {
            std::memset(value, 0, column.bytes);
          }
        }
      });
    }
  }
}

void scatter(const RowArray& array, const u32* rows, size_t count, Columns columns, size_t first) {
  const size_t tile = array.row_bytes <= kShortRowBytes ? kScatterTile : 1;
  for (size_t begin = 0; begin < count; begin += tile) {
    const size_t end = std::min(count, begin + tile);
    for (const Column column : columns) {
      with_copy_for(column.bytes, [=](auto copy) {
        for (size_t i = begin; i < end; ++i) {
          if (!rows[i]) continue;
          copy(array.address(rows[i]) + column.offset, column.values + (first + i) * column.bytes,
               column.bytes);
        }
      });
    }
  }
}

void scatter(const RowArray& array, Span rows, Columns columns, size_t first) {
  const u64 stride = array.row_bytes;
  const size_t tile = stride <= kShortRowBytes ? kScatterTile : 1;
  for (size_t begin = 0; begin < rows.count; begin += tile) {
    const size_t count = std::min(tile, rows.count - begin);
    char* const start = array.address(rows.first) + begin * stride;
    for (const Column column : columns) {
      with_copy_for(column.bytes, [=](auto copy) {
        char* to = start + column.offset;
        const char* from = column.values + (first + begin) * column.bytes;
        for (size_t i = 0; i < count; ++i, to += stride, from += column.bytes)
          copy(to, from, column.bytes);
      });
    }
  }
}

void Blob::write(char* destination) const {
  u64 written = 0;
  for (const Piece& piece : pieces_) {
    std::memset(destination + written, 0, piece.offset - written);
    if (piece.bytes) std::memcpy(destination + piece.offset, piece.data, piece.bytes);
    written = piece.offset + piece.bytes;
  }
}

}  // namespace shmreplay
