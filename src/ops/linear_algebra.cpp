#include "ops/linear_algebra.h"

#include <limits>

#include "base/error.h"
#include "ops/contraction.h"
#include "ops/control_flow.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::ops {
namespace {

using Values = std::vector<Value>;

Value as_matrices(const Value& input) {
  expect_float(input);
  if (input.rank() < 2) fail("expected matrices, found {}", describe(input));
  return widen(input);
}

/// A negative axis counts from the end. It stays, with size one.
Value line_at(const Value& input, int axis, const Value& position) {
  return gather(input, reshape(position, {1}), input.rank() + axis);
}

Value rows_of(const Value& matrix) {
  return positions_along(matrix.builder(), matrix.size(-2), 0, 2);
}

Value columns_of(const Value& matrix) { return positions_along(matrix.builder(), matrix.size(-1)); }

Value transposed(const Value& matrix) { return move_axis(matrix, -1, -2); }

/// `step` takes the trip, the matrix and the others, and gives the next matrix and any values to
/// stack.
Values sweep(const Expr& trips, const Value& matrix, const Values& others,
             const std::function<Values(const Values&)>& step) {
  return repeat(index_scalar(matrix.builder(), trips), {}, {matrix}, others,
                [&](Builder& inner, const Values& arguments) {
                  Values results = step(arguments);
                  results.insert(results.begin(), boolean_scalar(inner, true));
                  return results;
                });
}

/// Multiplies by the reflection whose vector is one at row `step`, and `column` below that.
Value reflect(const Value& matrix, const Value& column, const Value& scale, const Value& step) {
  const Value rows = rows_of(matrix);
  const Value vector = select(less(step, rows), column, cast(equal(rows, step), column.element()));
  return matrix - vector * (scale * matrix_product(transposed(vector), matrix));
}

}  // namespace

Value cholesky(const Value& matrix) {
  const Value wide = as_matrices(matrix);
  const Expr size = wide.builder().unify(wide.size(-2), wide.size(-1), "the rows and columns");
  if (element_count(wide.shape()) == 0) return matrix;
  const auto eliminate = [](const Values& arguments) -> Values {
    const Value& step = arguments[0];
    const Value& rest = arguments[1];
    const Value line = line_at(rest, -1, step);
    const Value column = select(less(rows_of(rest), step), scalar_like(rest, 0),
                                line / square_root(line_at(line, -2, step)));
    return {select(less(step, columns_of(rest)), rest - column * transposed(column),
                   select(equal(step, columns_of(rest)), column, rest))};
  };
  const Value factor = sweep(size, wide, {}, eliminate)[0];
  const Value is_definite = reduce(Operation::bitwise_and,
                                   less(0.0, factor) | ~equal(rows_of(factor), columns_of(factor)),
                                   {wide.rank() - 2, wide.rank() - 1}, true);
  return cast(select(is_definite, factor, std::numeric_limits<double>::quiet_NaN()),
              matrix.element());
}

Value solve_lower_triangular(const Value& matrix, const Value& right, bool has_unit_diagonal) {
  Builder& builder = matrix.builder();
  const Value wide = as_matrices(matrix);
  const Expr size = builder.unify(wide.size(-2), wide.size(-1), "the rows and columns");
  builder.unify(size, as_matrices(right).size(-2), "the rows of both sides");
  if (element_count(right.shape()) == 0) return right;
  const auto eliminate = [&](const Values& arguments) -> Values {
    const Value& step = arguments[0];
    const Value& rest = arguments[1];
    const Value column = line_at(arguments[2], -1, step);
    Value row = line_at(rest, -2, step);
    if (!has_unit_diagonal) row = row / line_at(column, -2, step);
    return {select(less(step, rows_of(rest)), rest - column * row,
                   select(equal(step, rows_of(rest)), row, rest))};
  };
  return cast(sweep(size, widen(right), {wide}, eliminate)[0], right.element());
}

std::pair<Value, Value> householder_factors(const Value& matrix) {
  const Value wide = as_matrices(matrix);
  const Shape batch = part(wide.shape(), 0, wide.rank() - 2);
  const Expr steps = minimum(wide.size(-2), wide.size(-1));
  if (element_count(wide.shape()) == 0) return {matrix, view(matrix, join(batch, {steps}), {})};
  const auto eliminate = [&](const Values& arguments) -> Values {
    const Value& step = arguments[0];
    const Value& rest = arguments[1];
    const Value rows = rows_of(rest);
    const Value column = line_at(rest, -1, step);
    const Value pivot = line_at(column, -2, step);
    const std::vector<int> down = {rest.rank() - 2};
    const Value tail = select(less(step, rows), absolute(column), 0.0);
    const Value largest = reduce(Operation::maximum, tail, down, true);
    const Value is_done = equal(largest, 0.0);
    // In this unit, the squares neither overflow nor underflow.
    const Value unit = select(is_done, scalar_like(rest, 1), maximum(largest, absolute(pivot)));
    const Value norm = unit * square_root((pivot / unit) * (pivot / unit) +
                                          sum((tail / unit) * (tail / unit), down, true));
    const Value diagonal = select(is_done, pivot, select(less(pivot, 0.0), norm, -norm));
    const Value scale = select(~is_done, (diagonal - pivot) / diagonal, 0.0);
    const Value vector = select(~is_done, column / (pivot - diagonal), 0.0);
    const Value stored =
        select(less(step, rows), vector, select(equal(step, rows), diagonal, rest));
    return {select(less(step, columns_of(rest)), reflect(rest, vector, scale, step),
                   select(equal(step, columns_of(rest)), stored, rest)),
            reshape(scale, batch)};
  };
  const Values results = sweep(steps, wide, {}, eliminate);
  return {cast(results[0], matrix.element()), cast(move_axis(results[1], 0, -1), matrix.element())};
}

Value householder_product(const Value& vectors, const Value& scales) {
  const Value wide = as_matrices(vectors);
  const Expr steps = scales.size(-1);
  const Value identity =
      broadcast_to(cast(equal(rows_of(wide), columns_of(wide)), wide.element()), wide.shape());
  if (element_count(wide.shape()) == 0 || steps == 0) return cast(identity, vectors.element());
  const auto apply = [&](const Values& arguments) -> Values {
    const Value step = index_scalar(arguments[0].builder(), steps - 1) - arguments[0];
    const Value scale = unsqueeze(line_at(arguments[3], -1, step), {scales.rank()});
    return {reflect(arguments[1], line_at(arguments[2], -1, step), scale, step)};
  };
  return cast(sweep(steps, identity, {wide, widen(scales)}, apply)[0], vectors.element());
}

}  // namespace sessile::ops
