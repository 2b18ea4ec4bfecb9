#include <cmath>
#include <limits>
#include <numbers>

#include "autodiff/rules.h"
#include "ops/elementwise.h"

namespace sessile::autodiff {
namespace {

using namespace ops;

/// The derivative by one operand, for the operations that have a smooth one.
Value slope(Operation operation, const Application& node, size_t position) {
  const Value x = widen(node.inputs[0]);
  const Value other = widen(node.inputs[node.inputs.size() > 1 ? 1 : 0]);
  const Value y = widen(node.result);
  const bool is_first = position == 0;
  switch (operation) {
    case Operation::multiply:
    case Operation::multiply_add:
      return is_first ? other : x;
    case Operation::divide:
      return is_first ? 1.0 / other : -(y / other);
    case Operation::remainder:
      return -round((x - y) / other);
    case Operation::power:
      // Zero to the power of anything, and anything to the power of zero, are constants.
      return is_first
                 ? other * map(operation,
                               {x, select(equal(x, 0.0) & equal(other, 0.0), other, other - 1.0)})
                 : y * logarithm(select(equal(x, 0.0), scalar_like(x, 1), x));
    case Operation::square_root:
      return 0.5 / y;
    case Operation::exponential:
      return y;
    case Operation::exponential_minus_one:
      return exponential(x);
    case Operation::logarithm:
      return 1.0 / x;
    case Operation::logarithm_one_plus:
      return 1.0 / (x + 1.0);
    case Operation::sigmoid:
      return y * (1.0 - y);
    case Operation::hyperbolic_tangent:
      return 1.0 - y * y;
    case Operation::error_function:
      return exponential(-(x * x)) * (2 * std::numbers::inv_sqrtpi);
    case Operation::sine:
      return map(Operation::cosine, {x});
    case Operation::cosine:
      return -map(Operation::sine, {x});
    case Operation::arc_tangent:
      return 1.0 / (x * x + 1.0);
    default:
      return {};
  }
}

/// Two operands that vary share a tie. One that ties with a constant gets nothing, as ReLU does.
Value through_extreme(Operation operation, const Application& node, size_t position,
                      const Value& cotangent) {
  const Value& own = node.inputs[position];
  const Value& other = node.inputs[1 - position];
  const bool is_maximum = operation == Operation::maximum;
  // The result is often stored already, where the operand is not.
  if (!node.is_wanted[1 - position])
    return select(is_maximum ? less(other, node.result) : less(node.result, other), cotangent, 0.0);
  return select(is_maximum ? less(other, own) : less(own, other), cotangent,
                select(equal(own, other), cotangent * 0.5, 0.0));
}

Value through_operand(Operation operation, const Application& node, size_t position,
                      const Value& cotangent, bool is_masked) {
  const Value& first = node.inputs[0];
  switch (operation) {
    case Operation::add:
      return cotangent;
    case Operation::subtract:
      return position == 0 ? cotangent : -cotangent;
    case Operation::negate:
      return -cotangent;
    case Operation::cast:
      return cast(cotangent, first.element());
    case Operation::absolute:
      return select(less(0.0, first), cotangent, select(less(first, 0.0), -cotangent, 0.0));
    case Operation::select:
      return position == 1 ? select(first, cotangent, 0.0)
                           : select(first, scalar_like(cotangent, 0), cotangent);
    case Operation::minimum:
    case Operation::maximum:
      return through_extreme(operation, node, position, cotangent);
    default:
      break;
  }
  if (position == 2 || (operation == Operation::remainder && position == 0)) return cotangent;
  Value factor = slope(operation, node, position);
  if (!factor) return {};
  const auto constant = uniform_element(factor);
  if (is_masked && !(constant && std::isfinite(constant->as_double()))) {
    const Value is_finite = less(absolute(factor), std::numeric_limits<double>::infinity());
    factor = select(is_finite | ~equal(cotangent, 0.0), factor, 0.0);
  }
  return cast(widen(cotangent) * factor, cotangent.element());
}

}  // namespace

Values through_map(Operation operation, const Application& node, const Value& cotangent,
                   bool is_masked) {
  Values results(node.inputs.size());
  for (size_t position = 0; position < results.size(); ++position) {
    if (node.is_wanted[position])
      results[position] = through_operand(operation, node, position, cotangent, is_masked);
  }
  return results;
}

}  // namespace sessile::autodiff
