// Keeps random reads of a file on a disk from reading more than they need.
//
// A fault on a page that is not cached makes the kernel read all around it, often half a megabyte
// for one row. So a reader first asks for just the pages that it needs, which the disk then fetches
// side by side. That takes a system call for each piece, and so is done only while spot checks find
// pages missing. MADV_RANDOM would slow writers and saves, which gain by the kernel's habit.
#pragma once

#include <algorithm>
#include <atomic>
#include <utility>

#include "storage/segment.hpp"

namespace shmreplay {

// Some bytes of a file.
struct FilePiece {
  u64 begin, end;
};

// Needs no lock. Threads may race on its state, which only steers hints.
class DiskReads {
 public:
  explicit DiskReads(const Segment& segment) : segment_(segment) {}

  // These take the pieces that are about to be read, as piece_at(0) to piece_at(count - 1), and
  // pass over empty ones.
  template <class PieceAt>
  bool should_request(size_t count, PieceAt piece_at) {
    if (count == 0 || continues_last_read(count, piece_at) || !is_check_due()) return false;
    const FilePiece first = piece_at(0);
    const size_t checks = std::min<size_t>(
        count, 1 + count / kPiecesToACheck + count * (first.end - first.begin) / kBytesToACheck);
    for (size_t check = 0; check < checks; ++check)
      spot_check(piece_at((2 * check + 1) * count / (2 * checks)));
    return hits_to_go_.load(std::memory_order_relaxed) > 0;
  }

  template <class PieceAt>
  void request(size_t count, PieceAt piece_at) const {
    FilePiece run{0, 0};
    for (size_t i = 0; i < count; ++i) {
      const FilePiece piece = piece_at(i);
      if (piece.begin == piece.end) continue;
      if (piece.begin >= run.begin && piece.begin <= run.end + kJoinedGap) {
        run.end = std::max(run.end, piece.end);
      } else {
        request(std::exchange(run, piece));
      }
    }
    request(run);
  }

 private:
  static constexpr u64 kPiecesToACheck = 128;
  static constexpr u64 kBytesToACheck = 512 << 10;
  static constexpr u64 kJoinedGap = 4 << 10;
  static constexpr u64 kSequentialGap = 64 << 10;

  // Whether the reads go through the file in order, as a queue's and a save's do. The kernel then
  // rightly reads ahead.
  template <class PieceAt>
  bool continues_last_read(size_t count, PieceAt piece_at) {
    u64 end = last_end_.load(std::memory_order_relaxed);
    last_end_.store(piece_at(count - 1).end, std::memory_order_relaxed);
    for (size_t i = 0; i < count; ++i) {
      const FilePiece piece = piece_at(i);
      if (piece.begin == piece.end) continue;
      if (piece.begin < end || piece.begin > end + kSequentialGap) return false;
      end = piece.end;
    }
    return true;
  }

  bool is_check_due();
  void spot_check(FilePiece piece);
  void request(FilePiece piece) const;

  const Segment& segment_;
  std::atomic<u64> last_end_ = 0;
  std::atomic<i64> checked_at_ = 0;
  std::atomic<u32> hits_to_go_ = 0;  // spot checks that must succeed in a row to end the requests
};

}  // namespace shmreplay
