#include "common/sequences.hpp"

namespace shmreplay {

SHMREPLAY_VECTORISED u32 count_many_consecutive(const u32* numbers, size_t count) {
  constexpr u32 kBlock = 64;
  const u32 first = numbers[0];
  u32 found = 0;
  for (; found + kBlock <= count; found += kBlock) {
    const u32* const block = numbers + found;
    u32 differences = 0;
    for (u32 i = 0; i < kBlock; ++i) differences |= block[i] ^ (first + found + i);
    if (differences) break;
  }
  while (found < count && numbers[found] == first + found) ++found;
  return found;
}

SHMREPLAY_VECTORISED void count_up_many(i64* numbers, size_t count, i64 first) {
#pragma GCC unroll 4
  for (size_t i = 0; i < count; ++i) numbers[i] = first + static_cast<i64>(i);
}

SHMREPLAY_VECTORISED void fill_many(double* numbers, size_t count, double value) {
  std::fill_n(numbers, count, value);
}
SHMREPLAY_VECTORISED void fill_many(i64* numbers, size_t count, i64 value) {
  std::fill_n(numbers, count, value);
}

}  // namespace shmreplay
