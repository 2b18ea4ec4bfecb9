#pragma once

#include "ops/value.h"

namespace sessile::ops {

/// The positions of the `count` largest or smallest elements, in order. Ties go to the first, and
/// a NaN is larger than any number. The work is linear in the axis, and quadratic in `count`.
Value top_positions(const Value& input, int axis, const Expr& count, bool largest);

}  // namespace sessile::ops
