#include "storage/copy.hpp"

#include <algorithm>

#include "common/sequences.hpp"
#include "storage/moves.hpp"

#ifdef __x86_64__
#include <emmintrin.h>
#endif

namespace shmreplay {
namespace {

// Short rows go in tiles, leaf by leaf. Long ones go one by one, in the order of their bytes.
constexpr u64 kShortRowBytes = 1024;
constexpr u64 kScatterTileBytes = 8 << 10;
// Rows that take more than this cannot stay in a processor's cache.
constexpr u64 kCachedBytes = 32 << 20;
// A write finds its rows' old lines gone well before that, as a program uses other memory too.
constexpr u64 kFetchedTableBytes = kCachedBytes / 4, kStreamedTableBytes = kCachedBytes / 2;
// For a leaf longer than this, memcpy alone is faster than copy_and_fetch.
constexpr u64 kLongestFetchedBytes = 8192;
constexpr u64 kSmallLeafBytes = 16;
constexpr u64 kPrefetchedBytes = 256;

// The start of what the columns take from a row, and the offset of the last byte to fetch ahead.
struct Wanted {
  u64 first = ~u64{0}, last = 0;

  explicit Wanted(Columns columns) {
    for (const Column& column : columns) {
      if (column.bytes == 0) continue;
      first = std::min(first, column.offset);
      last = std::max(last, column.offset + column.bytes - 1);
    }
    last = std::min(last, first + kPrefetchedBytes - 1);
  }
  bool is_nothing() const { return first == ~u64{0}; }
};

[[gnu::always_inline]] inline void prefetch_rows(const RowArray array, const Wanted wanted,
                                                 const u32* rows, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const char* const row = array.address(std::max(rows[i], array.first_row));
    for (u64 at = wanted.first; at < wanted.last; at += kCacheLine) fetch_ahead(row + at);
    fetch_ahead(row + wanted.last);
  }
}

// Copies a long leaf while it fetches the same leaf of the next row. The processor's own prefetcher
// would start anew at each row, and at each page within it.
SHMREPLAY_VECTORISED void copy_and_fetch(char* to, const char* from, u64 bytes, const char* next) {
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

void gather_long_rows(const RowArray array, const Wanted wanted, const u32* rows, size_t count,
                      Columns columns, size_t first) {
  constexpr size_t kAhead = 2;
  prefetch_rows(array, wanted, rows, std::min(count, kAhead));
  for (size_t i = 0; i < count; ++i) {
    if (i + kAhead < count) prefetch_rows(array, wanted, rows + i + kAhead, 1);
    const bool next_row_follows = i + 1 < count && rows[i + 1];
    for (const Column column : columns) {
      char* const value = column.values + (first + i) * column.bytes;
      const bool is_worth_fetching =
          column.bytes > kPrefetchedBytes && column.bytes <= kLongestFetchedBytes;
      if (!rows[i]) {
        std::memset(value, 0, column.bytes);
      } else if (next_row_follows && is_worth_fetching) {
        copy_and_fetch(value, array.address(rows[i]) + column.offset, column.bytes,
                       array.address(rows[i + 1]) + column.offset);
      } else {
        std::memcpy(value, array.address(rows[i]) + column.offset, column.bytes);
      }
    }
  }
}

// Rows of several cache lines go in small tiles, so that their prefetches come evenly and not in
// bursts. For smaller ones, choosing each leaf's copy less often gains more. No row may be 0.
template <size_t kTile>
SHMREPLAY_VECTORISED void gather_short_rows(const RowArray array, const Wanted wanted,
                                            const u32* rows, size_t count, Columns columns,
                                            size_t first) {
  // A row takes a few nanoseconds to copy, and over a hundred to come from memory.
  constexpr size_t kAhead = kTile > 4 ? 128 : 56;
  prefetch_rows(array, wanted, rows, std::min(count, kAhead));
  if (columns.count == 1) {
    const Column column = *columns.first;
    return with_copy_for(column.bytes, [=](auto copy) __attribute__((always_inline)) {
      char* to = column.values + first * column.bytes;
      for (size_t i = 0; i < count; ++i, to += column.bytes) {
        if (i + kAhead < count) prefetch_rows(array, wanted, rows + i + kAhead, 1);
        copy(to, array.address(rows[i]) + column.offset, column.bytes);
      }
    });
  }
  const auto copy_tile = [&](size_t begin, size_t size) __attribute__((always_inline)) {
    for (const Column column : columns) {
      with_copy_for(column.bytes, [=](auto copy) __attribute__((always_inline)) {
        char* to = column.values + (first + begin) * column.bytes;
        for (size_t i = 0; i < size; ++i, to += column.bytes)
          copy(to, array.address(rows[begin + i]) + column.offset, column.bytes);
      });
    }
  };
  size_t begin = 0;
  for (; begin + kTile <= count; begin += kTile) {
    const size_t next = std::min(count, begin + kAhead);
    prefetch_rows(array, wanted, rows + next, std::min(count - next, kTile));
    copy_tile(begin, kTile);
  }
  copy_tile(begin, count - begin);
}

// For one leaf of up to kSmallLeafBytes. The loop is so short that the processor runs far enough
// ahead by itself, unless the rows must come from memory.
void gather_small_leaf(const RowArray array, const u32* rows, size_t count, const Column column,
                       size_t first) {
  constexpr size_t kAhead = 128;
  static constexpr char kZeros[kSmallLeafBytes] = {};
  const auto leaf_of = [=](size_t i) {
    return rows[i] ? array.address(rows[i]) + column.offset : kZeros;
  };
  const size_t fetched = array.bytes_in_use >= kCachedBytes ? count : 0;
  for (size_t i = 0; i < std::min(fetched, kAhead); ++i) fetch_ahead(leaf_of(i));
  with_copy_for(std::min(column.bytes, kSmallLeafBytes),
                [=](auto copy) __attribute__((always_inline)) {
                  char* to = column.values + first * column.bytes;
                  size_t i = 0;
                  for (; i + kAhead < fetched; ++i, to += column.bytes) {
                    fetch_ahead(leaf_of(i + kAhead));
                    copy(to, leaf_of(i), column.bytes);
                  }
                  for (; i < count; ++i, to += column.bytes) copy(to, leaf_of(i), column.bytes);
                });
}

// Writes rows that lie `stride` apart, leaf by leaf.
[[gnu::always_inline]] inline void interleave(char* rows, u64 stride, size_t count, Columns columns,
                                              size_t first) {
  for (const Column column : columns) {
    with_copy_for(column.bytes, [=](auto copy) __attribute__((always_inline)) {
      char* to = rows + column.offset;
      const char* from = column.values + first * column.bytes;
#pragma GCC unroll 4
      for (size_t i = 0; i < count; ++i, to += stride, from += column.bytes)
        copy(to, from, column.bytes);
    });
  }
}

// The processor's own prefetcher cannot follow stores that go leaf by leaf, hence `fetches`.
SHMREPLAY_VECTORISED void interleave_in_tiles(char* rows, u64 stride, size_t count, Columns columns,
                                              size_t first, bool fetches) {
  const size_t tile = stride <= kShortRowBytes ? kScatterTileBytes / (stride + 1) : 1;
  for (size_t begin = 0; begin < count; begin += tile) {
    const size_t size = std::min(tile, count - begin);
    if (fetches) fetch_to_write(rows + (begin + size) * stride, size * stride);
    interleave(rows + begin * stride, stride, size, columns, first + begin);
  }
}

#ifdef __x86_64__
constexpr u64 kStreamedTileBytes = 4 << 10;

// Puts rows together in a small buffer, and sends its whole cache lines straight to memory. A plain
// store would first read the line that it replaces.
SHMREPLAY_VECTORISED void stream_rows(char* destination, u64 stride, size_t count, Columns columns,
                                      size_t first) {
  alignas(kCacheLine) char buffer[kStreamedTileBytes + 2 * kCacheLine] = {};
  const size_t tile = kStreamedTileBytes / stride;
  u64 filled = reinterpret_cast<std::uintptr_t>(destination) % kCacheLine;
  u64 others = filled;  // the first line's bytes that belong to an earlier row
  char* line = destination - filled;
  for (size_t begin = 0; begin < count; begin += tile) {
    const size_t size = std::min(tile, count - begin);
    interleave(buffer + filled, stride, size, columns, first + begin);
    filled += size * stride;
    u64 sent = 0;
    if (others && filled >= kCacheLine) {
      std::memcpy(line + others, buffer + others, kCacheLine - others);
      others = 0;
      sent = kCacheLine;
    }
    for (; sent + kCacheLine <= filled; sent += kCacheLine) {
      const auto* const from = reinterpret_cast<const __m128i*>(buffer + sent);
      auto* const to = reinterpret_cast<__m128i*>(line + sent);
      for (int quarter = 0; quarter < 4; ++quarter) _mm_stream_si128(to + quarter, from[quarter]);
    }
    std::memmove(buffer, buffer + sent, kCacheLine);
    line += sent;
    filled -= sent;
  }
  std::memcpy(line + others, buffer + others, filled - others);
  _mm_sfence();  // or the store that publishes the rows could overtake these
}
#endif

}  // namespace

void gather(const RowArray& array, const u32* rows, size_t count, Columns columns, size_t first) {
  const Wanted wanted(columns);
  if (wanted.is_nothing()) return;
  if (columns.count == 1 && columns.first->bytes <= kSmallLeafBytes)
    return gather_small_leaf(array, rows, count, *columns.first, first);
  if (array.row_bytes > kShortRowBytes)
    return gather_long_rows(array, wanted, rows, count, columns, first);
  const auto gather_some =
      wanted.last - wanted.first < kCacheLine ? gather_short_rows<16> : gather_short_rows<4>;
  u32 has_padding = 0;
  for (size_t i = 0; i < count; ++i) has_padding |= rows[i] == 0;
  if (!has_padding) return gather_some(array, wanted, rows, count, columns, first);

  for (size_t begin = 0; begin < count;) {
    size_t padding = begin;
    while (padding < count && rows[padding]) ++padding;
    gather_some(array, wanted, rows + begin, padding - begin, columns, first + begin);
    begin = padding;
    while (begin < count && !rows[begin]) ++begin;
    for (const Column column : columns)
      std::memset(column.values + (first + padding) * column.bytes, 0,
                  (begin - padding) * column.bytes);
  }
}

void fetch_rows(const RowArray& array, const u32* rows, size_t count) {
  if (array.bytes_in_use < kCachedBytes || array.row_bytes > kPrefetchedBytes) return;
  const Column whole_row{0, array.row_bytes, nullptr};
  prefetch_rows(array, Wanted({&whole_row, 1}), rows, count);
}

static void scatter_apart(const RowArray& shared_array, const u32* rows, size_t count,
                          Columns columns, size_t first) {
  constexpr size_t kTile = 8, kAhead = 16;
  const RowArray array = shared_array;  // a copy, which no store to a row can change
  const bool is_short = array.row_bytes <= kShortRowBytes;
  const size_t tile = is_short ? kTile : 1;
  // A row need not start where a cache line does.
  const u64 fetched_bytes = is_short ? array.row_bytes + kCacheLine - 1 : kPrefetchedBytes;
  for (size_t begin = 0, next = 0; begin < count; begin += tile) {
    const size_t end = std::min(count, begin + tile);
    for (; next < std::min(count, end + kAhead); ++next) {
      if (rows[next]) fetch_to_write(array.address(rows[next]), fetched_bytes);
    }
    for (const Column column : columns) {
      with_copy_for(column.bytes, [=](auto copy) __attribute__((always_inline)) {
        const char* from = column.values + (first + begin) * column.bytes;
        for (size_t i = begin; i < end; ++i, from += column.bytes) {
          if (rows[i]) copy(array.address(rows[i]) + column.offset, from, column.bytes);
        }
      });
    }
  }
}

void scatter(const RowArray& array, const u32* rows, size_t count, Columns columns, size_t first) {
  constexpr u32 kLongRun = 8;
  size_t apart = 0;  // where the rows begin that are not yet written
  for (size_t at = 0; at < count;) {
    const u32 run = rows[at] ? count_consecutive(rows + at, count - at) : 1;
    if (run >= kLongRun) {
      if (apart < at) scatter_apart(array, rows + apart, at - apart, columns, first + apart);
      scatter(array, Span{rows[at], run}, columns, first + at);
      apart = at + run;
    }
    at += run;
  }
  if (apart < count) scatter_apart(array, rows + apart, count - apart, columns, first + apart);
}

void scatter(const RowArray& array, Span rows, Columns columns, size_t first) {
  const u64 stride = array.row_bytes;
  char* const start = array.address(rows.first);
  if (rows.count == 1) return interleave(start, stride, 1, columns, first);
  const u64 table_bytes = stride <= kShortRowBytes ? array.bytes_in_use : 0;
#ifdef __x86_64__
  if (table_bytes >= kStreamedTableBytes && rows.count * stride >= kScatterTileBytes)
    return stream_rows(start, stride, rows.count, columns, first);
#endif
  interleave_in_tiles(start, stride, rows.count, columns, first, table_bytes >= kFetchedTableBytes);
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
