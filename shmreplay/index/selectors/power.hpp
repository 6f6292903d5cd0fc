// Raising a batch of priorities to a power, several to an instruction.
#pragma once

#include "common/basics.hpp"

namespace shmreplay {

// Within these bounds a power neither overflows nor comes near the subnormal numbers.
inline bool is_mild_exponent(double exponent) { return exponent >= -8 && exponent <= 8; }
inline bool is_mild_base(double base) { return (base >= 1e-30) & (base <= 1e30); }

// The relative error is below 2e-13. The arrays must not overlap.
void raise_all(const double* bases, size_t count, double exponent, double* powers);

}  // namespace shmreplay
