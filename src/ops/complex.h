#pragma once

#include "ops/value.h"

namespace sessile::ops {

/// Complex numbers, as two tensors of one shape.
struct Complex {
  /// These two convert from and to a last axis that holds the parts.
  static Complex of_pairs(const Value& pairs);
  Value pairs() const;

  Value real;
  Value imaginary;
};

/// It overflows only if the result does.
Value length_of(const Complex& z);
Complex quotient(const Complex& a, const Complex& b);
Complex exponential_of(const Complex& z);
Complex logarithm_of(const Complex& z);
Complex root_of(const Complex& z);

/// The discrete Fourier transform along some axes, not divided by their lengths. If `is_half`, the
/// signal is real, and the spectrum has the first half of the last of those axes. A real signal may
/// lack its imaginary part.
Complex fourier_transform(const Complex& input, const std::vector<int>& axes, const Shape& lengths,
                          bool is_inverse, bool is_half);

}  // namespace sessile::ops
