// Reductions, scans and scatters: each combines groups of elements.

#include <algorithm>
#include <functional>

#include "autodiff/rules.h"
#include "base/error.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::autodiff {
namespace {

using namespace ops;

/// The elements of some tensors, each of which belongs to one element of a result.
struct Groups {
  std::function<Value(Operation, const Values&)> combine;
  /// For each element of a member, that of its group.
  std::function<Value(const Value& results, size_t member)> spread;
};

Values for_each(const Values& members, const std::function<Value(const Value&, size_t)>& function) {
  Values results;
  for (const Value& member : members) results.push_back(function(member, results.size()));
  return results;
}

/// A factor of a product, in parts that let the others' product be found with no division by zero.
struct Parts {
  explicit Parts(const Value& factor)
      : is_zero(equal(factor, 0.0)),
        count(cast(is_zero, ElementType::int32)),
        nonzero(select(is_zero, scalar_like(factor, 1), factor)),
        zero(select(is_zero, factor, 0.0)) {}

  Value is_zero;
  Value count;
  Value nonzero;
  /// Always zero, but its derivative keeps second derivatives right.
  Value zero;
};

Values through_product(const Groups& groups, const Values& members, const Value& cotangent) {
  const auto total = [&](Operation operation, Value Parts::* part) {
    return groups.combine(operation, for_each(members, [&](const Value& member, size_t) {
                            return Parts(member).*part;
                          }));
  };
  const Value scaled = cotangent * total(Operation::multiply, &Parts::nonzero);
  const Value count = total(Operation::add, &Parts::count);
  const Value zeros = total(Operation::add, &Parts::zero);
  return for_each(members, [&](const Value& member, size_t number) {
    const Parts own(member);
    const Value others = groups.spread(count, number) - own.count;
    const Value rest = groups.spread(scaled, number) / own.nonzero;
    return select(
        equal(others, 0.0), rest,
        select(equal(others, 1.0), rest * (groups.spread(zeros, number) - own.zero), 0.0));
  });
}

Values through_extreme(const Groups& groups, const Values& members, const Value& result,
                       Value cotangent, bool is_shared) {
  const Values wins = for_each(members, [&](const Value& member, size_t number) {
    return equal(member, groups.spread(result, number));
  });
  if (is_shared) {
    const Value count = groups.combine(Operation::add, for_each(wins, [](const Value& won, size_t) {
                                         return cast(won, ElementType::int32);
                                       }));
    cotangent = cotangent / cast(maximum(count, 1.0), cotangent.element());
  }
  return for_each(wins, [&](const Value& won, size_t number) {
    return select(won, groups.spread(cotangent, number), 0.0);
  });
}

/// The row-major position of each element within the axes from `first` on.
Value positions_in(const Value& value, int first) {
  const Expr position =
      flatten(part(axis_variables(value.shape()), first), part(value.shape(), first));
  return {value.builder(), value.builder().graph().index(value.shape(), position)};
}

Value sum_from_end(const Value& value) {
  const int last = value.rank() - 1;
  return reverse(scan(Operation::add, reverse(value, last), last), last);
}

/// Whether no later update goes to the same element, if comparing the updates is less work than a
/// pass over the base. An axis along which a slice just runs needs no comparing.
Value last_writers(const graph::Scatter& scatter, const Groups& groups, const Values& members) {
  if (scatter.is_masked || !fixed_sizes(members[1].shape()) ||
      element_count(members[1].shape()) == 0)
    return {};
  Value places = groups.spread(positions_in(members[0], 0), 1);
  const Coordinates axes = axis_variables(places.shape());
  for (int axis = 0; axis < places.rank(); ++axis) {
    const auto is_slice = [&](const Expr& at) { return !(at - axes[axis]).has_variables(); };
    const auto varies = [&](const Expr& at) { return depends_on(at, axes[axis]); };
    if (!axes[axis].constant() && std::ranges::any_of(scatter.coordinates, is_slice) &&
        std::ranges::count_if(scatter.coordinates, varies) == 1)
      places = slice(places, axis, 0, 1);
  }
  const int64_t count = element_count(places.shape()).offset();
  if (count > estimate(element_count(members[0].shape())) / count) return {};
  Builder& builder = places.builder();
  const Value is_later =
      less(positions_along(builder, count, 0, 2), positions_along(builder, count, 1, 2));
  const Value is_same = equal(reshape(places, {count, 1}), reshape(places, {1, count}));
  const Value is_replaced = reduce(Operation::bitwise_or, is_later & is_same, {1}, false);
  return broadcast_to(reshape(~is_replaced, places.shape()), members[1].shape());
}

}  // namespace

Values through_reduce(const graph::Reduce& reduce, const Application& node,
                      const Value& cotangent) {
  const Value& input = node.inputs[0];
  const int rank = cotangent.rank();
  const Groups groups{[&](Operation operation, const Values& members) {
                        return reduce_last(operation, members[0], reduce.count);
                      },
                      [&](const Value& results, size_t) {
                        return plain_view(results, input.shape(),
                                          part(axis_variables(input.shape()), 0, rank));
                      }};
  if (reduce.operation == Operation::add) return {groups.spread(cotangent, 0)};
  if (reduce.operation == Operation::multiply) return through_product(groups, {input}, cotangent);
  if (reduce.ties == graph::Ties::none) return {};
  if (reduce.ties != graph::Ties::first)
    return through_extreme(groups, {input}, node.result, cotangent, true);
  const Value positions = cast(positions_in(input, rank), ElementType::int32);
  const Value none = scalar(input.builder(), identity_of(Operation::minimum, ElementType::int32));
  const Value first = groups.combine(
      Operation::minimum, {select(equal(input, groups.spread(node.result, 0)), positions, none)});
  return {select(equal(positions, groups.spread(first, 0)), groups.spread(cotangent, 0), 0.0)};
}

Values through_scan(Operation operation, const Application& node, const Value& cotangent) {
  if (operation == Operation::add) return {sum_from_end(cotangent)};
  const Value& input = node.inputs[0];
  const int last = input.rank() - 1;
  if (operation != Operation::multiply) {
    const Value winners =
        scan(Operation::maximum, select(equal(input, node.result), positions_in(input, last), 0.0),
             last);
    return {scatter_elements(zeros_like(input), winners, cotangent, last, Operation::add)};
  }
  const Parts own(input);
  const Value scaled = cotangent * scan(Operation::multiply, own.nonzero, last);
  const Value count = scan(Operation::add, own.count, last);
  const Value zeros = scan(Operation::add, own.zero, last);
  const auto later = [&](double zero_count, const Value& terms) {
    return sum_from_end(select(equal(count, zero_count), terms, 0.0));
  };
  return {select(own.is_zero,
                 later(1, scaled) + later(2, scaled * zeros) - later(2, scaled) * own.zero,
                 (later(0, scaled) + later(1, scaled * zeros)) / own.nonzero)};
}

Values through_scatter(const graph::Scatter& scatter, const Application& node,
                       const Value& cotangent) {
  const Values members = {node.inputs[0], node.inputs[1]};
  Builder& builder = cotangent.builder();
  const auto with_tables = [&](const Value& first, const Value& second) {
    Values inputs = node.inputs;
    inputs[0] = first;
    inputs[1] = second;
    return inputs;
  };
  const Groups groups{
      [&](Operation operation, const Values& parts) {
        return Value(builder, builder.graph().scatter({scatter.coordinates, operation},
                                                      nodes_of(with_tables(parts[0], parts[1]))));
      },
      [&](const Value& results, size_t member) {
        return member == 0 ? results
                           : plain_view(members[1].shape(), {{{}, 0, scatter.coordinates}},
                                        with_tables(results, results));
      }};
  if (scatter.combiner == Operation::add) return {cotangent, groups.spread(cotangent, 1)};
  if (scatter.combiner == Operation::multiply) return through_product(groups, members, cotangent);
  if (scatter.combiner) return through_extreme(groups, members, node.result, cotangent, true);
  // The last writer of an element owns it.
  if (const Value is_last = last_writers(scatter, groups, members)) {
    return {Value(builder, builder.graph().scatter(
                               scatter, nodes_of(with_tables(cotangent, zeros_like(members[1]))))),
            select(is_last, groups.spread(cotangent, 1), 0.0)};
  }
  Values turns = {plain_view(index_scalar(builder, -1), members[0].shape(), {}),
                  positions_in(members[1], 0)};
  if (scatter.is_masked) turns[1] = select(node.inputs[2], turns[1], -2.0);
  return through_extreme(groups, turns, groups.combine(Operation::maximum, turns), cotangent,
                         false);
}

}  // namespace sessile::autodiff
