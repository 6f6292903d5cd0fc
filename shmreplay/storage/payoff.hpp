#pragma once

#include <algorithm>
#include <string_view>

#include "common/basics.hpp"

namespace shmreplay {

// Whether one part of a writer's rows is worth trying to compress.
//
// After a run of rows that did not shrink, it is only *probed*, at growing intervals. A probe tries
// a sample of the same few places in the latest rows, which repeats itself if a dictionary would
// help. Some probes also try one row's part whole, which takes as long as copying dozens.
class Payoff {
 public:
  bool is_skipped() const { return is_skipped_; }
  // A much longer part than those that failed is other data.
  bool should_try(u64 bytes) const {
    const bool is_due = misses_ + 1 == next_probe_ && probes_ % kProbesToAWholeOne == 0;
    return !is_skipped_ || is_due || bytes > 2 * longest_miss_;
  }

  void count_success() {
    const i64 misses = std::max(std::min<i64>(misses_, 0) - kMissesForASuccess, -kMostCredit);
    *this = {};
    misses_ = misses;
  }

  // For a part that is stored as it is, tried or not. shrinks(sample) tries a sample.
  template <class Shrinks>
  void count_miss(std::string_view part, bool may_get_dictionary, Shrinks shrinks) {
    longest_miss_ = std::max<u64>(longest_miss_, part.size());
    if (++misses_ <= next_probe_ - kRowsInASample) return;
    if (may_get_dictionary) add_to_sample(part);
    if (misses_ < next_probe_) return;
    is_skipped_ = !shrinks(sample_);
    sample_.clear();
    probes_ += next_probe_ > kWidestInterval;
    next_probe_ += std::min(next_probe_ + 1, kWidestInterval);
  }

 private:
  static constexpr i64 kRowsInASample = 32;
  static constexpr i64 kWidestInterval = 509;  // a prime, to meet every environment of a vector
  static constexpr u32 kProbesToAWholeOne = 4;
  // So rows of which a few shrink are all tried.
  static constexpr i64 kMissesForASuccess = 8, kMostCredit = 256;
  static constexpr u64 kPlaces = 8, kBytesAtAPlace = 32;

  void add_to_sample(std::string_view part) {
    const u64 gap = std::max<u64>(part.size() / kPlaces, kBytesAtAPlace);
    for (u64 at = (gap - kBytesAtAPlace) / 2; at < part.size(); at += gap)
      sample_ += part.substr(at, kBytesAtAPlace);
  }

  i64 misses_ = 0;  // less the credit for successes
  i64 next_probe_ = kRowsInASample;
  u32 probes_ = 0;  // at the widest interval
  u64 longest_miss_ = 0;
  bool is_skipped_ = false;
  std::string sample_;
};

}  // namespace shmreplay
