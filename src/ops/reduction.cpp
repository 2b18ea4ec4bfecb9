#include "ops/reduction.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "ops/elementwise.h"
#include "ops/folding.h"
#include "ops/movement.h"

namespace sessile::ops {
namespace {

std::vector<Value> slices(std::vector<Value> inputs, int64_t start, int64_t count,
                          int64_t step = 1) {
  for (Value& input : inputs) input = slice(input, input.rank() - 1, start, count, step);
  return inputs;
}

std::vector<Value> end_to_end(std::vector<Value> first, const std::vector<Value>& second) {
  for (size_t position = 0; position < first.size(); ++position)
    first[position] = concatenate({first[position], second[position]}, second[position].rank() - 1);
  return first;
}

int64_t fixed_length(const Value& input) {
  const auto length = input.size(-1).constant();
  if (!length) fail("a reduction by this function needs a fixed length, found {}", describe(input));
  return *length;
}

/// Terms that are one are kept out of the sum, where they would swallow all small ones.
Value logarithm_of_sum(const Value& terms, const Value& is_one, const std::vector<int>& axes,
                       bool keep) {
  const Value ones = cast(is_one, terms.element());
  const Value count = sum(ones, axes, keep);
  const Value rest = sum(terms - ones, axes, keep);
  return select(less(0.0, count), logarithm_one_plus(rest + (count - 1.0)), logarithm(rest));
}

/// The node's one input, if it only moves that or rounds it to another float type.
Value source_of(const Value& value) {
  const graph::Node& node = value.builder().graph()[value.node()];
  const auto* map = node.as<graph::Map>();
  if (node.inputs.size() != 1 ||
      !(node.as<graph::View>() || (map && map->operation == Operation::cast)))
    return {};
  Value source(value.builder(), node.inputs[0]);
  return is_float(source.element()) ? source : Value();
}

/// Nothing, unless a sum of exponentials lies at most `steps` views and casts before the input.
Value logarithm_of_exponentials(const Value& input, int steps) {
  const graph::Node node = input.builder().graph()[input.node()];
  if (const Value source = source_of(input); source && steps > 0) {
    const Value inner = logarithm_of_exponentials(source, steps - 1);
    if (!inner) return {};
    const auto* view = node.as<graph::View>();
    return view ? plain_view(input.shape(), view->map, {inner}) : cast(inner, input.element());
  }
  const auto* reduce = node.as<graph::Reduce>();
  if (reduce == nullptr || reduce->operation != Operation::add) return {};
  const Value terms(input.builder(), node.inputs[0]);
  Value origin = terms;
  while (const Value source = source_of(origin)) origin = source;
  const auto* map = input.builder().graph()[origin.node()].as<graph::Map>();
  if (map == nullptr || map->operation != Operation::exponential) return {};
  return logarithm_of_sum(terms, equal(terms, 1.0),
                          axis_range(terms.rank() - reduce->count, terms.rank()), false);
}

}  // namespace

Value reduce_last(Operation operation, const Value& input, int count, graph::Ties ties) {
  if (count == 0) return input;
  return {input.builder(), input.builder().graph().reduce(operation, input.node(), count, ties)};
}

Value reduce(Operation operation, const Value& input, const std::vector<int>& axes, bool keep,
             graph::Ties ties) {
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
  if (!result) result = reduce_last(operation, arranged, count, ties);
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
  const Value largest = reduce(Operation::maximum, wide, axes, true, graph::Ties::none);
  const Value shift =
      select(less(absolute(largest), std::numeric_limits<double>::infinity()), largest, 0.0);
  const Value result = logarithm(sum(exponential(wide - shift), axes, true)) + shift;
  return cast(keep ? result : squeeze(result, axes), input.element());
}

Value position_of_extreme(Operation extreme, const Value& input, int axis, bool last, bool keep) {
  input.builder().require(input.size(axis) - 1, fmt::format("axis {} is empty", axis));
  Value is_extreme = equal(input, reduce(extreme, input, {axis}, true));
  if (is_float(input.element())) is_extreme = is_extreme | ~equal(input, input);
  const Value positions = positions_along(input.builder(), input.size(axis), axis, input.rank());
  const Value others = index_scalar(input.builder(), last ? 0 : input.size(axis));
  return reduce(last ? Operation::maximum : Operation::minimum,
                select(is_extreme, positions, others), {axis}, keep);
}

Value scan(Operation operation, const Value& input, int axis) {
  if (input.element() == ElementType::boolean) fail("expected numbers, found {}", describe(input));
  const Value arranged = move_axis(widen(input), axis, -1);
  const Value result(input.builder(), input.builder().graph().scan(operation, arranged.node()));
  return cast(move_axis(result, -1, axis), input.element());
}

std::vector<Value> reduce_in_pairs(std::vector<Value> inputs, const Combiner& combiner) {
  for (int64_t length = fixed_length(inputs[0]); length > 1; length = (length + 1) / 2) {
    const int64_t pairs = length / 2;
    inputs = end_to_end(combiner(slices(inputs, 0, pairs, 2), slices(inputs, 1, pairs, 2)),
                        slices(inputs, 2 * pairs, length % 2));
  }
  for (Value& input : inputs) input = take(input, input.rank() - 1, 0);
  return inputs;
}

std::vector<Value> scan_by_doubling(std::vector<Value> inputs, const Combiner& combiner) {
  const int64_t length = fixed_length(inputs[0]);
  for (int64_t reach = 1; reach < length; reach *= 2) {
    inputs = end_to_end(slices(inputs, 0, reach), combiner(slices(inputs, 0, length - reach),
                                                           slices(inputs, reach, length - reach)));
  }
  return inputs;
}

Softmax softmax_steps(const Value& input, const std::vector<int>& axes, bool is_guarded) {
  const Value wide = widen(input);
  const double lowest = wide.element() == ElementType::float64
                            ? std::numeric_limits<double>::lowest()
                            : std::numeric_limits<float>::lowest();
  const Value bases = is_guarded ? maximum(reduce(Operation::maximum, wide, axes, true), lowest)
                                 : reduce(Operation::maximum, wide, axes, true, graph::Ties::none);
  const Value weights = exponential(wide - bases);
  const Value sums = sum(weights, axes, true);
  // In a row that is not hidden, the largest score alone gives one.
  const Value factors = 1.0 / (is_guarded ? maximum(sums, 1.0) : sums);
  return {cast(weights * factors, input.element()), bases, factors};
}

Value softmax(const Value& input, const std::vector<int>& axes) {
  return softmax_steps(input, axes, false).weights;
}

Value guarded_softmax(const Value& input, const std::vector<int>& axes) {
  return softmax_steps(input, axes, true).weights;
}

Value log_softmax(const Value& input, const std::vector<int>& axes) {
  const Value wide = widen(input);
  const Value shifted = wide - reduce(Operation::maximum, wide, axes, true, graph::Ties::none);
  return cast(shifted - logarithm_of_sum(exponential(shifted), equal(shifted, 0.0), axes, true),
              input.element());
}

Value careful_logarithm(const Value& input) {
  const bool may_be_sum = !input.is_known() && is_float(input.element());
  const Value result = may_be_sum ? logarithm_of_exponentials(input, 4) : Value();
  return result ? result : logarithm(input);
}

Standardized standardize(const Value& input, const std::vector<int>& axes, double epsilon) {
  expect_float(input);
  const Value wide = widen(input);
  const Value centre = mean(wide, axes, true);
  const Value centred = wide - centre;
  const Value inverse = 1.0 / square_root(mean(centred * centred, axes, true) + epsilon);
  return {centred * inverse, centre, inverse};
}

Standardized normalize_root_mean_square(const Value& input, const std::vector<int>& axes,
                                        double epsilon) {
  const Value wide = widen(input);
  const Value inverse = 1.0 / square_root(mean(wide * wide, axes, true) + epsilon);
  return {wide * inverse, broadcast_to(scalar_like(inverse, 0), inverse.shape()), inverse};
}

}  // namespace sessile::ops
