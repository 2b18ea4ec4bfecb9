#pragma once

#include "ops/value.h"

namespace sessile::ops {

// These take float32 or float64. Their formulas are also right when they are differentiated.

Value tangent(const Value& x);
Value arc_sine(const Value& x);
Value arc_cosine(const Value& x);
Value hyperbolic_sine(const Value& x);
Value hyperbolic_cosine(const Value& x);
Value inverse_hyperbolic_sine(const Value& x);
Value inverse_hyperbolic_cosine(const Value& x);
Value inverse_hyperbolic_tangent(const Value& x);

}  // namespace sessile::ops
