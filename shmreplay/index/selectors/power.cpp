#include "index/selectors/power.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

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
  // Two short chains of terms, so that they overlap.
  const double s2 = s * s, s4 = s2 * s2;
  const double series = (1 + s4 * (1. / 5 + s4 * (1. / 9 + s4 * (1. / 13 + s4 * (1. / 17))))) +
                        s2 * (1. / 3 + s4 * (1. / 7 + s4 * (1. / 11 + s4 * (1. / 15))));
  return k + s * series * (2 / kLn2);
}

// 2^y = 2^n e^f, with n the nearest integer, and e^f from its Taylor series.
[[gnu::always_inline]] inline double power_of_two(double y) {
  const double rounded = y + kRounder;
  const double f = (y - (rounded - kRounder)) * kLn2;
  const double f2 = f * f;
  const double series =
      (1 + f2 * (1. / 2 +
                 f2 * (1. / 24 + f2 * (1. / 720 + f2 * (1. / 40'320 + f2 * (1. / 3'628'800)))))) +
      f * (1 + f2 * (1. / 6 + f2 * (1. / 120 + f2 * (1. / 5'040 + f2 * (1. / 362'880 +
                                                                        f2 * (1. / 39'916'800))))));
  return same_bits<double>(same_bits<u64>(series) + (same_bits<u64>(rounded) << 52));
}

// These loops have no branch, so the compiler vectorises them.
SHMREPLAY_VECTORISED_ARITHMETIC void raise_mild(const double* bases, size_t count, double exponent,
                                                double* powers) {
  if (exponent == 1) return (void)std::copy_n(bases, count, powers);
  for (size_t i = 0; i < count; ++i) powers[i] = binary_logarithm(bases[i]);
  for (size_t i = 0; i < count; ++i) powers[i] = power_of_two(exponent * powers[i]);
}

}  // namespace

SHMREPLAY_VECTORISED_ARITHMETIC bool are_mild_bases(const double* bases, size_t count) {
  u64 mild = 0;
  for (size_t i = 0; i < count; ++i) {
    // Positive numbers are in the order of their bits, and all others lie beyond them.
    const i64 bits = same_bits<i64>(bases[i]);
    mild += (bits >= same_bits<i64>(1e-30)) & (bits <= same_bits<i64>(1e30));
  }
  return mild == count;
}

bool raise_if_mild(const double* bases, size_t count, double exponent, double* powers) {
  if (!is_mild_exponent(exponent) || !are_mild_bases(bases, count)) return false;
  raise_mild(bases, count, exponent, powers);
  return true;
}

SHMREPLAY_VECTORISED_ARITHMETIC void raise_two(double* values, size_t count, double floor) {
  for (size_t i = 0; i < count; ++i) {
    const u64 kept = -u64{values[i] >= floor};
    values[i] = same_bits<double>(same_bits<u64>(power_of_two(values[i])) & kept);
  }
}

SHMREPLAY_VECTORISED_ARITHMETIC void take_logarithms_of_1_plus(double* values, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    const double sum = 1 + values[i], rounded_off = values[i] - (sum - 1);
    values[i] = binary_logarithm(sum) + rounded_off / (sum * kLn2);
  }
}

void raise_all(const double* bases, size_t count, double exponent, double* powers) {
  if (raise_if_mild(bases, count, exponent, powers)) return;
  const bool in_bulk = is_mild_exponent(exponent);
  if (in_bulk) raise_mild(bases, count, exponent, powers);
  for (size_t i = 0; i < count; ++i) {
    if (!in_bulk || !is_mild_base(bases[i])) powers[i] = std::pow(bases[i], exponent);
  }
}

SHMREPLAY_VECTORISED_ARITHMETIC bool weigh_importance(const i64* sizes, const double* probabilities,
                                                      size_t count, double beta, bool normalize,
                                                      float* weights) {
  constexpr size_t kAtOnce = 256;
  i64 high_bits = 0;
  for (size_t i = 0; i < count; ++i) high_bits |= sizes[i] & ~i64{0x7fffffff};
  if (high_bits) return false;
  const auto chance = [=](size_t i) __attribute__((always_inline)) {
    return static_cast<i32>(sizes[i]) * probabilities[i];
  };
  // Dividing first keeps the power from overflowing. Chances are in the order of their bits.
  const i64 flip = beta >= 0 ? 0 : -1;
  i64 least = std::numeric_limits<i64>::max();
  for (size_t i = 0; i < count; ++i) least = std::min(least, same_bits<i64>(chance(i)) ^ flip);
  const double heaviest = normalize ? same_bits<double>(least ^ flip) : 1;
  for (size_t first = 0; first < count; first += kAtOnce) {
    const size_t some = std::min(kAtOnce, count - first);
    double chances[kAtOnce], powers[kAtOnce];
    for (size_t i = 0; i < some; ++i) chances[i] = chance(first + i) / heaviest;
    raise_all(chances, some, -beta, powers);
    for (size_t i = 0; i < some; ++i) weights[first + i] = static_cast<float>(powers[i]);
  }
  return true;
}

}  // namespace shmreplay
