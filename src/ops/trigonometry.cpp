#include "ops/trigonometry.h"

#include <numbers>

#include "ops/elementwise.h"

namespace sessile::ops {
namespace {

/// Beyond this, both inverse functions are log(2x), and their squares might overflow.
constexpr double kLarge = 1e9;

/// `result` for x >= 0, and mirrored for the rest. Unlike `absolute`, `odd(x, x)` has a slope at 0.
Value odd(const Value& x, const Value& result) { return select(less(x, 0.0), -result, result); }

}  // namespace

Value tangent(const Value& x) { return map(Operation::sine, {x}) / map(Operation::cosine, {x}); }

Value arc_sine(const Value& x) { return arc_tangent(x / square_root((1.0 - x) * (x + 1.0))); }

Value arc_cosine(const Value& x) { return arc_tangent(square_root((1.0 - x) / (x + 1.0))) * 2.0; }

Value hyperbolic_sine(const Value& x) {
  const Value half = exponential(absolute(x) * 0.5);
  const Value small = (exponential_minus_one(x) - exponential_minus_one(-x)) * 0.5;
  return select(less(absolute(x), 20.0), small, odd(x, half * 0.5 * half));
}

Value hyperbolic_cosine(const Value& x) {
  const Value half = exponential(odd(x, x) * 0.5);
  return half * 0.5 * half + 0.5 / half / half;
}

Value inverse_hyperbolic_sine(const Value& x) {
  const Value size = odd(x, x);
  const Value small = logarithm_one_plus(size + x * x / (square_root(x * x + 1.0) + 1.0));
  return odd(x, select(less(kLarge, size), logarithm(size) + std::numbers::ln2, small));
}

Value inverse_hyperbolic_cosine(const Value& x) {
  const Value small = logarithm_one_plus(x - 1.0 + square_root(x - 1.0) * square_root(x + 1.0));
  return select(less(kLarge, x), logarithm(x) + std::numbers::ln2, small);
}

Value inverse_hyperbolic_tangent(const Value& x) {
  return (logarithm_one_plus(x) - logarithm_one_plus(-x)) * 0.5;
}

}  // namespace sessile::ops
