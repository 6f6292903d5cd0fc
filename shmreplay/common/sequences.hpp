// Loops over arrays of numbers, which use the widest vectors that the processor has.
#pragma once

#include <algorithm>

#include "common/basics.hpp"

namespace shmreplay {

// Below this, a plain loop is quicker than the call of a vectorised one.
constexpr size_t kLongSequence = 16;

u32 count_many_consecutive(const u32* numbers, size_t count);
void count_up_many(i64* numbers, size_t count, i64 first);
void fill_many(i64* numbers, size_t count, i64 value);
void fill_many(double* numbers, size_t count, double value);

// How many of the numbers, from the first on, count up by one. There must be at least one.
inline u32 count_consecutive(const u32* numbers, size_t count) {
  if (count == 1 || numbers[1] != numbers[0] + 1) return 1;
  return count_many_consecutive(numbers, count);
}

// Writes first, first + 1, and so on.
inline void count_up(i64* numbers, size_t count, i64 first) {
  if (count >= kLongSequence) return count_up_many(numbers, count, first);
  for (size_t i = 0; i < count; ++i) numbers[i] = first++;
}

template <class Number>
void fill(Number* numbers, size_t count, Number value) {
  if (count >= kLongSequence) return fill_many(numbers, count, value);
  std::fill_n(numbers, count, value);
}

}  // namespace shmreplay
