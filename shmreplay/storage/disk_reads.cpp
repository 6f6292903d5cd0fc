#include "storage/disk_reads.hpp"

#include <fcntl.h>
#include <sys/mman.h>

namespace shmreplay {
namespace {

// A miss that goes unrequested reads some hundred pages, so misses must be rarer than that.
constexpr u32 kHitsThatShowCached = 256;
// The kernel cuts a request to the device's read-ahead size, of which this is the default.
constexpr u64 kLargestRequest = 128 << 10;

}  // namespace

// A check costs more than a small read of cached pages. So while all seems cached there is one for
// each tick of the coarse clock: reads that do miss are slow, and soon reach the next tick.
bool DiskReads::is_check_due() {
  if (hits_to_go_.load(std::memory_order_relaxed)) return true;
  const i64 now = coarse_now();
  return checked_at_.exchange(now, std::memory_order_relaxed) != now;
}

void DiskReads::spot_check(FilePiece piece) {
  if (piece.begin == piece.end) return;
  // The middle, because a piece's ends may have come with its neighbours.
  const u64 page = round_down((piece.begin + piece.end) / 2, page_size());
  unsigned char state = 0;
  const bool is_cached = mincore(segment_.data() + page, 1, &state) == 0 && (state & 1);
  const u32 to_go = hits_to_go_.load(std::memory_order_relaxed);
  if (!is_cached) {
    hits_to_go_.store(kHitsThatShowCached, std::memory_order_relaxed);
  } else if (to_go) {
    hits_to_go_.store(to_go - 1, std::memory_order_relaxed);
  }
}

void DiskReads::request(FilePiece piece) const {
  for (u64 at = round_down(piece.begin, page_size()); at < piece.end; at += kLargestRequest) {
    const u64 bytes = std::min(kLargestRequest, piece.end - at);
    (void)posix_fadvise(segment_.fd(), static_cast<off_t>(at), static_cast<off_t>(bytes),
                        POSIX_FADV_WILLNEED);
  }
}

}  // namespace shmreplay
