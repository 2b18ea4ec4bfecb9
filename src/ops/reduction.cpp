#include "ops/reduction.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "ops/elementwise.h"
#include "ops/folding.h"
#include "ops/indexing.h"
#include "ops/movement.h"

namespace sessile::ops {
namespace {

Value coordinates_of(const Value& input, int axis) {
  return positions_along(input.builder(), input.size(axis), axis, input.rank());
}

}  // namespace

Value reduce(Operation operation, const Value& input, const std::vector<int>& axes, bool keep) {
  if (axes.empty()) return input;
  if (input.element() == ElementType::boolean) {
    if (operation == Operation::maximum) operation = Operation::bitwise_or;
    if (operation == Operation::minimum) operation = Operation::bitwise_and;
    if (operation == Operation::add || operation == Operation::multiply) {
      fail("{} is not defined on bool", name_of(operation));
    }
  }
  std::vector<int> order = axis_range(0, input.rank());
  std::ranges::stable_partition(order,
                                [&](int axis) { return std::ranges::count(axes, axis) == 0; });
  const Value arranged = transpose(widen(input), order);
  const auto count = static_cast<int>(axes.size());
  Value result = fold_reduce(operation, arranged, count);
  if (!result) {
    result = {input.builder(), input.builder().graph().reduce(operation, arranged.node(), count)};
  }
  result = cast(result, input.element());
  return keep ? unsqueeze(result, axes) : result;
}

Value sum(const Value& input, const std::vector<int>& axes, bool keep) {
  return reduce(Operation::add, input, axes, keep);
}

Value mean(const Value& input, const std::vector<int>& axes, bool keep) {
  if (axes.empty()) return input;
  Expr count = 1;
  for (const int axis : axes) count = count * input.size(axis);
  const Value wide = is_integer(input.element()) && size_of(input.element()) < 8
                         ? cast(input, ElementType::int64)
                         : widen(input);
  const Value divisor = cast(index_scalar(input.builder(), count), wide.element());
  return cast(sum(wide, axes, keep) / divisor, input.element());
}

Value log_sum_exp(const Value& input, const std::vector<int>& axes, bool keep) {
  const Value wide = is_float(input.element()) ? widen(input) : cast(input, ElementType::float64);
  const Value largest = reduce(Operation::maximum, wide, axes, true);
  const Value shift =
      select(less(absolute(largest), std::numeric_limits<double>::infinity()), largest, 0.0);
  const Value result = logarithm(sum(exponential(wide - shift), axes, true)) + shift;
  return cast(keep ? result : squeeze(result, axes), input.element());
}

Value position_of_extreme(Operation extreme, const Value& input, int axis, bool last, bool keep) {
  input.builder().require(input.size(axis) - 1, fmt::format("axis {} is empty", axis));
  Value is_extreme = equal(input, reduce(extreme, input, {axis}, true));
  if (is_float(input.element())) is_extreme = is_extreme | ~equal(input, input);
  const Value others = index_scalar(input.builder(), last ? 0 : input.size(axis));
  return reduce(last ? Operation::maximum : Operation::minimum,
                select(is_extreme, coordinates_of(input, axis), others), {axis}, keep);
}

Value scan(Operation operation, const Value& input, int axis) {
  if (input.element() == ElementType::boolean) fail("expected numbers, found {}", describe(input));
  const Value arranged = move_axis(widen(input), axis, -1);
  const Value result(input.builder(), input.builder().graph().scan(operation, arranged.node()));
  return cast(move_axis(result, -1, axis), input.element());
}

Value top_positions(const Value& input, int axis, const Expr& count, bool largest) {
  input.builder().require(
      input.size(axis) - count,
      fmt::format("cannot take {} elements of {}", to_string(count), to_string(input.size(axis))));
  // An element's place in the order is the number of elements that come before it.
  const Value row = move_axis(input, axis, -1);
  const int last = row.rank() - 1;
  const Value own = unsqueeze(row, {last + 1});
  const Value other = unsqueeze(row, {last});
  const Value& low = largest ? own : other;
  const Value& high = largest ? other : own;
  Value is_better = less(low, high);
  Value is_tie = equal(low, high);
  if (is_float(input.element())) {
    is_better = is_better | (equal(low, low) & ~equal(high, high));
    is_tie = is_tie | ~(equal(low, low) | equal(high, high));
  }
  const Value is_earlier = less(coordinates_of(other, last + 1), coordinates_of(own, last));
  const Value places =
      sum(cast(is_better | (is_tie & is_earlier), ElementType::int64), {last + 1}, false);
  const Value positions = broadcast_to(coordinates_of(row, last), row.shape());
  const Value order = scatter_elements(positions, places, positions, last, std::nullopt);
  return move_axis(slice(order, last, 0, count), -1, axis);
}

Value softmax(const Value& input, const std::vector<int>& axes) {
  const Value wide = widen(input);
  const Value weights = exponential(wide - reduce(Operation::maximum, wide, axes, true));
  return cast(weights * (1.0 / sum(weights, axes, true)), input.element());
}

Value log_softmax(const Value& input, const std::vector<int>& axes) {
  const Value wide = widen(input);
  const Value shifted = wide - reduce(Operation::maximum, wide, axes, true);
  return cast(shifted - logarithm(sum(exponential(shifted), axes, true)), input.element());
}

Standardized standardize(const Value& input, const std::vector<int>& axes, double epsilon) {
  expect_float(input);
  const Value wide = widen(input);
  const Value centre = mean(wide, axes, true);
  const Value centred = wide - centre;
  const Value inverse = 1.0 / square_root(mean(centred * centred, axes, true) + epsilon);
  return {centred * inverse, centre, inverse};
}

Value normalize_root_mean_square(const Value& input, const std::vector<int>& axes, double epsilon) {
  const Value wide = widen(input);
  return wide * (1.0 / square_root(mean(wide * wide, axes, true) + epsilon));
}

}  // namespace sessile::ops
