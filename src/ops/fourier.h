#pragma once

#include "ops/value.h"

namespace sessile::ops {

/// The discrete Fourier transform of [..., parts, samples], in n log n steps. The parts are a real
/// one and perhaps an imaginary one, and missing samples are zero. The result is [..., 2, length],
/// in float32 or float64, and is not divided by the length.
Value fourier_transform(const Value& signal, const Expr& length, bool is_inverse);

/// The first half of a real signal's spectrum, in the same form, with each bin doubled that stands
/// for its mirror image too. The real part of its inverse transform is then that signal.
Value with_mirror_images(const Value& half, const Expr& length);

}  // namespace sessile::ops
