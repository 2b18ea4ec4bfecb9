#include "ops/movement.h"

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "ops/folding.h"

namespace sessile::ops {
namespace {

bool is_empty(const Shape& shape) { return std::ranges::count(shape, Expr(0)) != 0; }

Value empty_like(const Value& like, const Shape& shape) {
  if (const auto sizes = fixed_sizes(shape)) {
    return {like.builder(), Tensor::zeros(like.element(), *sizes)};
  }
  return plain_view(scalar_like(like, 0), shape, {});
}

/// Drops the pieces that never win, and the conditions that always hold.
IndexMap prune(IndexMap map) {
  IndexMap kept;
  for (Piece& piece : map) {
    auto guard = simplify(piece.guard);
    if (!guard) continue;
    piece.guard = std::move(*guard);
    kept.push_back(std::move(piece));
    if (kept.back().guard.empty()) break;
  }
  return kept;
}

/// Finds the shortest runs of axes, at the ends of both shapes, that hold equally many elements.
std::pair<int, int> last_matching_runs(const Shape& from, const Shape& to) {
  const auto from_rank = static_cast<int>(from.size());
  const auto to_rank = static_cast<int>(to.size());
  if (to_rank > 0 && to.back() == 1) return {from_rank, to_rank - 1};
  if (from_rank > 0 && from.back() == 1) return {from_rank - 1, to_rank};
  Expr from_count = 1;
  for (int from_start = from_rank - 1; from_start >= 0; --from_start) {
    from_count = from_count * from[from_start];
    Expr to_count = 1;
    for (int to_start = to_rank - 1; to_start >= 0; --to_start) {
      to_count = to_count * to[to_start];
      if (from_count == to_count) return {from_start, to_start};
    }
  }
  return {0, 0};
}

/// Treats each run of axes alone, so that coordinates are simple whatever the simplifier knows.
Coordinates reshape_coordinates(Shape from, Shape to, const Coordinates& point) {
  Coordinates result;
  while (!from.empty()) {
    const auto [from_start, to_start] = last_matching_runs(from, to);
    const Expr position =
        flatten(part(point, to_start, static_cast<int>(to.size())), part(to, to_start));
    result = join(unflatten(position, part(from, from_start)), result);
    from.resize(from_start);
    to.resize(to_start);
  }
  return result;
}

/// A slice's bound as a position in [lowest, size + lowest].
Expr clamp_bound(Builder& builder, const Expr& bound, const Expr& size, int64_t lowest,
                 const Expr& highest) {
  // Exporters write "to the end" as the largest int32 or int64.
  constexpr int64_t kEnd = std::numeric_limits<int32_t>::max();
  if (const auto fixed = bound.constant(); fixed && (*fixed >= kEnd || *fixed <= -kEnd)) {
    const bool is_beyond_all = *fixed > kLargestTensorElements || *fixed < -kLargestTensorElements;
    if (!is_beyond_all && !size.constant()) {
      builder.require(kEnd - 1 - size, "the sliced dimension does not fit in int32");
    }
    if (is_beyond_all || !size.constant()) return *fixed > 0 ? highest : minimum(lowest, highest);
  }
  return minimum(maximum(bound + size * is_less(bound, 0), lowest), highest);
}

Expr padded_coordinate(PadMode mode, const Expr& position, const Expr& size, const Expr& reach) {
  if (mode == PadMode::edge) return minimum(maximum(position, 0), size - 1);
  if (mode == PadMode::wrap) return position % size;
  if (is_nonnegative(size - 1 - reach)) return size - 1 - magnitude(size - 1 - magnitude(position));
  return size - 1 - magnitude(position % maximum(2 * size - 2, 1) - (size - 1));
}

/// A concatenation whose boundaries cannot be proved to be in order. As a view, it would test all
/// of them for each element.
Value written_in_turn(const std::vector<Value>& parts, const Shape& shape, int axis) {
  Builder& builder = parts[0].builder();
  graph::NodeId whole = plain_view(scalar_like(parts[0], 0), shape, {}).node();
  Expr start = 0;
  for (const Value& part : parts) {
    Coordinates place = axis_variables(part.shape());
    place[axis] = place[axis] + start;
    whole = builder.graph().scatter({std::move(place), std::nullopt}, {whole, part.node()});
    start = builder.shortened(start + part.size(axis));
  }
  return {builder, whole};
}

}  // namespace

Value plain_view(const Shape& shape, IndexMap map, const std::vector<Value>& inputs) {
  if (std::ssize(shape) > kLargestRank) check_limits(shape);
  Builder& builder = inputs[0].builder();
  return {builder, builder.graph().view(shape, prune(std::move(map)), nodes_of(inputs))};
}

Value plain_view(const Value& input, const Shape& shape, Coordinates coordinates) {
  if (input.rank() > 0 && input.constant() != nullptr && input.constant()->size() == 1) {
    return plain_view(shape, {Piece{}}, {scalar(input.builder(), input.constant()->get(0))});
  }
  return plain_view(shape, {{{}, 0, std::move(coordinates)}}, {input});
}

Value view(const Shape& shape, IndexMap map, const std::vector<Value>& inputs) {
  check_limits(shape);
  if (is_empty(shape)) return empty_like(inputs[0], shape);
  if (Value folded = fold_view(shape, map, inputs)) return folded;
  if (map.size() == 1 && inputs.size() == 1) {
    return plain_view(inputs[0], shape, std::move(map[0].coordinates));
  }
  return plain_view(shape, std::move(map), inputs);
}

Value view(const Value& input, const Shape& shape, Coordinates coordinates) {
  if (shape == input.shape() && coordinates == axis_variables(shape)) return input;
  if (!input.is_known() && !is_empty(shape)) {
    // A view of a formula is a formula, which a gather can turn into plain coordinates.
    if (const auto* index = input.builder().graph()[input.node()].as<graph::Index>()) {
      Substitution values;
      for (int axis = 0; axis < input.rank(); ++axis) values[axis] = coordinates[axis];
      return index_tensor(input.builder(), shape, substitute(index->value, values));
    }
  }
  return view(shape, {{{}, 0, std::move(coordinates)}}, {input});
}

Value guarded_view(const Value& input, const Shape& shape, const Guard& guard,
                   Coordinates coordinates, const Value& fill) {
  const auto conditions = simplify(guard);
  if (!conditions || is_empty(input.shape())) return plain_view(fill, shape, {});
  if (conditions->empty()) return plain_view(input, shape, std::move(coordinates));
  return plain_view(shape, {{*conditions, 0, std::move(coordinates)}, {{}, 1, {}}}, {input, fill});
}

Shape broadcast_shapes(Builder& builder, const Shape& left, const Shape& right) {
  const bool is_left_longer = left.size() >= right.size();
  Shape result = is_left_longer ? left : right;
  for (size_t back = 1; back <= std::min(left.size(), right.size()); ++back) {
    const Expr& first = left[left.size() - back];
    const Expr& second = right[right.size() - back];
    if (first.constant() && second.constant() && first != second && first != 1 && second != 1) {
      fail("the shapes {} and {} do not broadcast together", to_string(left), to_string(right));
    }
    result[result.size() - back] = builder.broadcast(first, second);
  }
  return result;
}

Coordinates broadcast_coordinates(Builder& builder, const Shape& from, const Shape& to,
                                  const Coordinates& point) {
  const auto mismatch = [&] {
    return fmt::format("the shape {} does not broadcast to {}", to_string(from), to_string(to));
  };
  if (from.size() > to.size()) fail("{}", mismatch());
  Coordinates result;
  size_t axis = to.size() - from.size();
  for (const Expr& size : from) {
    const Expr& target = to[axis];
    const Expr& position = point[axis++];
    if (size == 1 || size == target) {
      result.push_back(size == 1 ? 0 : position);
    } else if (size.constant() && target.constant()) {
      fail("{}", mismatch());
    } else if (builder.may_stretch(size, target)) {
      builder.require(-minimum(magnitude(size - target), magnitude(size - 1)), mismatch());
      result.push_back(minimum(position, size - 1));
    } else {
      builder.unify(size, target, "dimensions that broadcast together");
      result.push_back(position);
    }
  }
  return result;
}

Value broadcast_to(const Value& input, const Shape& shape) {
  check_limits(shape);
  return view(input, shape,
              broadcast_coordinates(input.builder(), input.shape(), shape, axis_variables(shape)));
}

Value along_axis(const Value& list, int axis, int rank) {
  if (list.rank() != 1) fail("expected a tensor of rank 1, found {}", describe(list));
  Shape shape(rank - axis, 1);
  shape[0] = list.size(0);
  return reshape(list, shape);
}

Value positions_along(Builder& builder, const Expr& count, int axis, int rank) {
  Shape shape(rank - axis, 1);
  shape[0] = count;
  return index_tensor(builder, shape, Expr::variable(0, count));
}

Value as_scalar(const Value& input) {
  const Expr count = element_count(input.shape());
  if (count.constant() && count != 1) fail("expected one element, found {}", describe(input));
  return reshape(input, {});
}

Value conform(const Value& value, const Shape& shape, std::string_view what) {
  if (value.shape() == shape) return value;
  bool fits = value.rank() == std::ssize(shape);
  for (int axis = 0; fits && axis < value.rank(); ++axis) {
    fits =
        value.size(axis) == shape[axis] || !value.size(axis).constant() || !shape[axis].constant();
    if (fits) value.builder().unify(value.size(axis), shape[axis], "the dimensions of operands");
  }
  if (!fits)
    fail("expected the shape {} for {}, found {}", to_string(shape), what, describe(value));
  return view(value, shape, axis_variables(shape));
}

Value reshape(const Value& input, const Shape& shape) {
  if (shape == input.shape()) return input;
  check_limits(shape);
  const Expr surplus = element_count(input.shape()) - element_count(shape);
  if (surplus != 0) {
    const std::string message =
        fmt::format("cannot reshape {} to {}, which has a different number of elements",
                    to_string(input.shape()), to_string(shape));
    input.builder().require(surplus, message);
    input.builder().require(-surplus, message);
  }
  if (is_empty(shape) || is_empty(input.shape())) return empty_like(input, shape);
  if (const auto sizes = fixed_sizes(shape); sizes && input.constant() != nullptr) {
    return {input.builder(), Tensor{input.element(), *sizes, input.constant()->data}};
  }
  return view(input, shape, reshape_coordinates(input.shape(), shape, axis_variables(shape)));
}

Value transpose(const Value& input, const std::vector<int>& permutation) {
  if (std::ssize(permutation) != input.rank()) {
    fail("expected a permutation of {} axes, found one of {}", input.rank(), permutation.size());
  }
  Shape shape;
  for (const int axis : permutation) shape.push_back(input.size(axis));
  const Coordinates point = axis_variables(shape);
  Coordinates coordinates(shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) coordinates[permutation[axis]] = point[axis];
  return view(input, shape, std::move(coordinates));
}

Value untranspose(const Value& input, const std::vector<int>& places) {
  std::vector<int> order(places.size());
  for (int axis = 0; axis < std::ssize(places); ++axis) order[places[axis]] = axis;
  return transpose(input, order);
}

Value move_axis(const Value& input, int from, int to) {
  std::vector<int> order = axis_range(0, input.rank());
  from = normalize_axis(from, input.rank());
  order.erase(order.begin() + from);
  order.insert(order.begin() + normalize_axis(to, input.rank()), from);
  return transpose(input, order);
}

Value unsqueeze(const Value& input, const std::vector<int>& axes) {
  Shape shape;
  int next = 0;
  for (int axis = 0; axis < input.rank() + std::ssize(axes); ++axis) {
    shape.push_back(std::ranges::count(axes, axis) != 0 ? 1 : input.size(next++));
  }
  return reshape(input, shape);
}

Value squeeze(const Value& input, const std::vector<int>& axes) {
  Shape shape;
  for (int axis = 0; axis < input.rank(); ++axis) {
    if (std::ranges::count(axes, axis) == 0) {
      shape.push_back(input.size(axis));
    } else {
      input.builder().require(-magnitude(input.size(axis) - 1),
                              fmt::format("expected size 1 to squeeze at axis {}, found {}", axis,
                                          to_string(input.shape())));
    }
  }
  Coordinates coordinates = axis_variables(shape);
  for (int axis = 0; axis < input.rank(); ++axis) {
    if (std::ranges::count(axes, axis) != 0) coordinates.insert(coordinates.begin() + axis, 0);
  }
  return view(input, shape, std::move(coordinates));
}

Value slice(const Value& input, int axis, const Expr& start, const Expr& count, const Expr& step) {
  Shape shape = input.shape();
  shape[axis] = count;
  Coordinates coordinates = axis_variables(shape);
  coordinates[axis] = start + coordinates[axis] * step;
  return view(input, shape, std::move(coordinates));
}

Value clamped_slice(const Value& input, int axis, const Expr& start, const Expr& end,
                    int64_t step) {
  if (step == 0) fail("a step cannot be zero");
  step = std::clamp(step, -kLargestTensorElements, kLargestTensorElements);
  Builder& builder = input.builder();
  const Expr& size = input.size(axis);
  const Expr highest = step > 0 ? size : size - 1;
  const Expr first = clamp_bound(builder, start, size, 0, highest);
  const Expr last = clamp_bound(builder, end, size, step > 0 ? 0 : -1, highest);
  const Expr count = maximum(
      step > 0 ? ceiling_divide(last - first, step) : ceiling_divide(first - last, -step), 0);
  // Where anything is selected, a forward slice did not start past the end.
  const bool is_plain = step > 0 && is_nonnegative(start) && !is_nonnegative(start - size) &&
                        start.offset() < kLargestTensorElements;
  return slice(input, axis, is_plain ? start : first, count, step);
}

Value take(const Value& input, int axis, const Expr& position) {
  const Shape shape = join(part(input.shape(), 0, axis), part(input.shape(), axis + 1));
  Coordinates coordinates = axis_variables(shape);
  coordinates.insert(coordinates.begin() + axis, position);
  return view(input, shape, std::move(coordinates));
}

Value reverse(const Value& input, int axis) {
  return slice(input, axis, input.size(axis) - 1, input.size(axis), -1);
}

Value concatenate(const std::vector<Value>& inputs, int axis) {
  const Value& first = inputs[0];
  Shape shape = first.shape();
  shape[axis] = 0;
  std::vector<Value> parts;
  bool is_named = false;
  for (const Value& input : inputs) {
    const auto mismatch = [&] {
      fail("cannot join {} and {} along axis {}", describe(first), describe(input), axis);
    };
    if (input.element() != first.element() || input.rank() != first.rank()) mismatch();
    for (int other = 0; other < first.rank(); ++other) {
      const Expr& size = input.size(other);
      if (other == axis || size == shape[other]) continue;
      if (size.constant() && shape[other].constant()) mismatch();
      shape[other] = first.builder().unify(shape[other], size, "dimensions off the joined axis");
    }
    const Expr total = shape[axis] + input.size(axis);
    shape[axis] = first.builder().shortened(total);
    is_named = is_named || shape[axis] != total;
    if (input.size(axis) != 0) parts.push_back(input);
  }
  if (parts.empty()) return empty_like(first, shape);
  const Coordinates point = axis_variables(shape);
  if (parts.size() == 1) return view(parts[0], shape, point);
  if (is_named) return written_in_turn(parts, shape, axis);
  IndexMap map;
  Expr end = 0;
  for (const Value& input : parts) {
    Coordinates coordinates = point;
    coordinates[axis] = point[axis] - end;
    end = end + input.size(axis);
    map.push_back({{end - 1 - point[axis]}, static_cast<int>(map.size()), std::move(coordinates)});
  }
  map.back().guard.clear();
  return view(shape, std::move(map), parts);
}

Value tile(const Value& input, const Shape& repeats) {
  if (std::ssize(repeats) != input.rank()) {
    fail("expected {} repeat counts, found {}", input.rank(), repeats.size());
  }
  Shape shape = input.shape();
  for (int axis = 0; axis < input.rank(); ++axis) shape[axis] = shape[axis] * repeats[axis];
  if (is_empty(shape)) return empty_like(input, shape);
  Coordinates coordinates = axis_variables(shape);
  for (int axis = 0; axis < input.rank(); ++axis) {
    if (repeats[axis] != 1) coordinates[axis] = coordinates[axis] % input.size(axis);
  }
  return view(input, shape, std::move(coordinates));
}

Value in_blocks(const Value& rows, const Expr& count, const Expr& size) {
  const int last = rows.rank() - 1;
  const Shape shape = join(part(rows.shape(), 0, last), {count, size});
  const Coordinates at = axis_variables(shape);
  const Expr position = at[last] * size + at[last + 1];
  return guarded_view(rows, shape, {rows.size(last) - 1 - position},
                      join(part(at, 0, last), {position}), scalar_like(rows, 0));
}

Value share_heads(const Value& input, const Expr& heads) {
  if (input.size(1) == heads) return input;
  const Expr group = maximum(heads / maximum(input.size(1), 1), 1);
  input.builder().unify(heads, group * input.size(1),
                        "the query heads and a multiple of the key heads");
  Shape shape = input.shape();
  shape[1] = heads;
  Coordinates coordinates = axis_variables(shape);
  coordinates[1] = coordinates[1] / group;
  return view(input, shape, std::move(coordinates));
}

Value pad(const Value& input, const Shape& before, const Shape& after, PadMode mode,
          const Value& fill) {
  Builder& builder = input.builder();
  Shape shape = input.shape();
  for (int axis = 0; axis < input.rank(); ++axis) {
    const Expr size = shape[axis] + before[axis] + after[axis];
    builder.require(size, fmt::format("the pads of axis {} remove more than its {} elements", axis,
                                      to_string(shape[axis])));
    shape[axis] = before[axis] + after[axis] == 0 ? size : maximum(size, 0);
  }
  check_limits(shape);
  if (is_empty(shape)) return empty_like(input, shape);
  Coordinates coordinates = axis_variables(shape);
  Guard guard;
  for (int axis = 0; axis < input.rank(); ++axis) {
    const bool grows_before = !is_nonnegative(-before[axis]);
    const bool grows_after = !is_nonnegative(-after[axis]);
    Expr& position = coordinates[axis];
    position = position - before[axis];
    if (mode == PadMode::constant) {
      if (grows_before) guard.push_back(position);
      if (grows_after) guard.push_back(input.size(axis) - 1 - position);
    } else if (grows_before || grows_after) {
      // Cropping comes first, and what is left is repeated.
      const Expr start = maximum(-before[axis], 0);
      const Expr size = input.size(axis) - start + minimum(after[axis], 0);
      builder.require(size - 1, fmt::format("axis {} has no elements to repeat", axis));
      position = start + padded_coordinate(mode, position - start, size,
                                           maximum(before[axis], after[axis]));
    }
  }
  if (guard.empty()) return view(input, shape, std::move(coordinates));
  const Value filler = fill ? as_scalar(fill) : scalar_like(input, 0);
  if (filler.element() != input.element()) {
    fail("cannot pad {} with {}", describe(input), describe(filler));
  }
  if (Value folded = fold_view(shape, {{guard, 0, coordinates}, {{}, 1, {}}}, {input, filler})) {
    return folded;
  }
  return guarded_view(input, shape, guard, std::move(coordinates), filler);
}

}  // namespace sessile::ops
