#include "storage/copy.hpp"

#include <algorithm>

namespace shmreplay {
namespace {

constexpr u64 kCacheLine = 64;
constexpr size_t kTileRows = 16;
// The processor's own prefetcher follows a longer leaf once it has begun.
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

// Short rows go in tiles, leaf by leaf. Long ones go one by one, in the order of their bytes.
size_t tile_rows(const RowRing& ring) { return ring.row_bytes <= 1024 ? kTileRows : 1; }

void prefetch_rows(const RowRing& ring, const u32* rows, size_t count) {
  const u64 bytes = std::min(ring.row_bytes, kPrefetchedBytes);
  for (size_t i = 0; i < count; ++i) {
    if (!rows[i]) continue;
    const char* const row = ring.address(rows[i]);
    for (u64 at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(row + at);
    __builtin_prefetch(row + bytes - 1);
  }
}

}  // namespace

void gather(const RowRing& ring, const u32* rows, size_t count, Columns columns) {
  const size_t tile = tile_rows(ring);
  prefetch_rows(ring, rows, std::min(count, tile));
  for (size_t begin = 0; begin < count; begin += tile) {
    const size_t end = std::min(count, begin + tile);
    prefetch_rows(ring, rows + end, std::min(count - end, tile));
    for (const Column column : columns) {
      with_copy_for(column.bytes, [=](auto copy) {
        for (size_t i = begin; i < end; ++i) {
          char* const value = column.values + i * column.bytes;
          if (rows[i]) {
            copy(value, ring.address(rows[i]) + column.offset, column.bytes);
          } else {
            std::memset(value, 0, column.bytes);
          }
        }
      });
    }
  }
}

void scatter(const RowRing& ring, const u32* rows, size_t count, Columns columns, size_t first) {
  const size_t tile = tile_rows(ring);
  for (size_t begin = 0; begin < count; begin += tile) {
    const size_t end = std::min(count, begin + tile);
    for (const Column column : columns) {
      with_copy_for(column.bytes, [=](auto copy) {
        for (size_t i = begin; i < end; ++i) {
          copy(ring.address(rows[i]) + column.offset, column.values + (first + i) * column.bytes,
               column.bytes);
        }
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
