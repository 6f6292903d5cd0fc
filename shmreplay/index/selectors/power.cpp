#include "index/selectors/power.hpp"

#include <cmath>

namespace shmreplay {
namespace {

constexpr double kLn2 = 0.6931471805599453;
constexpr u64 kBitsOfOne = 0x3ff0000000000000, kBitsOfRootHalf = 0x3fe6a09e667f3bcd;
// Adding it rounds a small number to an integer, which then stands in the sum's low bits.
constexpr double kRounder = 0x1.8p52;

template <class To, class From>
To same_bits(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

// With x = m * 2^k and m near 1, ln m = 2 atanh(s) = 2 (s + s^3/3 + ...), where s = (m-1)/(m+1).
[[gnu::always_inline]] inline double binary_logarithm(double x) {
  const u64 biased_k = (same_bits<u64>(x) + (kBitsOfOne - kBitsOfRootHalf)) >> 52;
  const double m = same_bits<double>(same_bits<u64>(x) + kBitsOfOne - (biased_k << 52));
  const double k = same_bits<double>(same_bits<u64>(kRounder) + biased_k) - (kRounder + 1023);
  const double s = (m - 1) / (m + 1);
  double series = 0;
#pragma GCC unroll 10
  for (int odd = 19; odd > 0; odd -= 2) series = series * (s * s) + 1.0 / odd;
  return k + s * series * (2 / kLn2);
}

// 2^y = 2^n e^f, with n the nearest integer, and e^f from its Taylor series.
[[gnu::always_inline]] inline double power_of_two(double y) {
  const double rounded = y + kRounder;
  const double f = (y - (rounded - kRounder)) * kLn2;
  double series = 0, factorial = 479'001'600;
#pragma GCC unroll 13
  for (int term = 12; term >= 0; factorial /= term ? term : 1, --term)
    series = series * f + 1 / factorial;
  return same_bits<double>(same_bits<u64>(series) + (same_bits<u64>(rounded) << 52));
}

// The loop has no branch, so the compiler vectorises it. The loader picks the version for the
// processor.
#ifdef __x86_64__
[[gnu::target_clones("avx2", "default")]]
#endif
void raise_mild(const double* bases, size_t count, double exponent, double* powers) {
  for (size_t i = 0; i < count; ++i) powers[i] = binary_logarithm(bases[i]);
  for (size_t i = 0; i < count; ++i) powers[i] = power_of_two(exponent * powers[i]);
}

}  // namespace

void raise_all(const double* bases, size_t count, double exponent, double* powers) {
  const bool in_bulk = is_mild_exponent(exponent);
  if (in_bulk) raise_mild(bases, count, exponent, powers);
  for (size_t i = 0; i < count; ++i) {
    if (!in_bulk || !is_mild_base(bases[i])) powers[i] = std::pow(bases[i], exponent);
  }
}

}  // namespace shmreplay
