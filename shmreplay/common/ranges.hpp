// The loops behind checkpoint/ranges.py, which says what they are for.
#pragma once

#include <vector>

#include "common/basics.hpp"

namespace shmreplay {

struct NumberRange {
  static constexpr i64 kMissing = -(i64{1} << 62);

  i64 first, count;
};

// Stops once there are more than `most`.
template <class Number>
std::vector<NumberRange> ranges_of(const Number* numbers, size_t count, size_t most) {
  std::vector<NumberRange> ranges;
  for (size_t begin = 0, end; begin < count && ranges.size() <= most; begin = end) {
    const u64 offset = static_cast<u64>(numbers[begin]) - begin;
    for (end = begin + 1; end < count && static_cast<u64>(numbers[end]) - end == offset;) ++end;
    ranges.push_back({static_cast<i64>(numbers[begin]), static_cast<i64>(end - begin)});
  }
  return ranges;
}

// The known ranges are distinct and ascend. A number in known[k] becomes as far past targets[k].
inline std::vector<NumberRange> translate(const NumberRange* ranges, size_t count,
                                          const NumberRange* known, const i64* targets,
                                          size_t known_count) {
  // Unsigned, since a checkpoint may hold any numbers.
  const auto past = [](i64 number, i64 first) {
    return static_cast<u64>(number) - static_cast<u64>(first);
  };
  std::vector<NumberRange> found;
  const NumberRange* const known_end = known + known_count;
  for (size_t i = 0; i < count; ++i) {
    const i64 first = ranges[i].first;
    const NumberRange* next = std::partition_point(known, known_end, [&](NumberRange each) {
      return each.first <= first && past(first, each.first) >= static_cast<u64>(each.count);
    });
    for (u64 done = 0, all = static_cast<u64>(ranges[i].count); done < all;) {
      const i64 number = static_cast<i64>(static_cast<u64>(first) + done);
      i64 target = NumberRange::kMissing;
      u64 taken = all - done;
      if (next != known_end && number < next->first) {
        taken = std::min(taken, past(next->first, number));
      } else if (next != known_end) {
        const u64 size = static_cast<u64>(next->count);
        const u64 skipped = std::min(size, past(number, next->first));
        target = targets[next++ - known] + static_cast<i64>(skipped);
        taken = std::min(taken, size - skipped);
      }
      if (taken) found.push_back({target, static_cast<i64>(taken)});
      done += taken;
    }
  }
  return found;
}

}  // namespace shmreplay
