#include "ops/indexing.h"

#include "base/error.h"
#include "base/faults.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::ops {
namespace {

void expect_integers(const Value& value) {
  if (!is_integer(value.element())) fail("expected integers, found {}", describe(value));
}

/// The indices as an affine function of `point`, if they are one. None is then negative.
std::optional<Expr> affine_indices(const Tensor& indices, const Expr& extent,
                                   const Coordinates& point, Builder& builder) {
  const int64_t count = indices.size();
  int64_t lowest = 0;
  int64_t highest = -1;
  for (int64_t position = 0; position < count; ++position) {
    const int64_t index = indices.get(position).as_integer();
    lowest = std::min(lowest, index);
    highest = std::max(highest, index);
  }
  const auto check = [&](int64_t index, int64_t least_extent) {
    builder.require(extent - std::min(least_extent, Expr::kLargestSymbol * 2),
                    fmt::format("index {} is out of range for a dimension of size {}", index,
                                to_string(extent)));
  };
  check(highest, std::min(highest, Expr::kLargestSymbol) + 1);
  check(lowest, -std::max(lowest, -Expr::kLargestSymbol - 1));
  if (count == 0) return 0;
  if (lowest < 0 && highest >= 0) return std::nullopt;

  const int64_t first = indices.get(0).as_integer();
  std::vector<int64_t> steps(point.size());
  Expr formula = lowest < 0 ? extent + first : first;
  int64_t stride = 1;
  for (size_t axis = point.size(); axis-- > 0; stride *= indices.shape[axis]) {
    if (indices.shape[axis] > 1) steps[axis] = indices.get(stride).as_integer() - first;
    formula = formula + point[axis] * steps[axis];
  }
  for (int64_t position = 0; position < count; ++position) {
    int64_t expected = first;
    int64_t rest = position;
    for (size_t axis = point.size(); axis-- > 0; rest /= indices.shape[axis]) {
      expected += rest % indices.shape[axis] * steps[axis];
    }
    if (indices.get(position).as_integer() != expected) return std::nullopt;
  }
  return formula;
}

/// The coordinate that `indices` holds at `point`. A lookup table is added to `inputs` if needed.
Expr indexed_coordinate(const Value& indices, const Expr& extent, const Coordinates& point,
                        std::vector<Value>& inputs, bool is_clamped = false) {
  expect_integers(indices);
  Builder& builder = indices.builder();
  if (const auto constant = evaluate(indices)) {
    if (auto formula = affine_indices(*constant, extent, point, builder)) return *formula;
  } else if (indices.is_known() && element_count(indices.shape()) == 1) {
    const Expr index = indices.content(0);
    const std::string message = fmt::format("index {} is out of range for a dimension of size {}",
                                            to_string(index), to_string(extent));
    builder.require(extent - 1 - index, message);
    builder.require(extent + index, message);
    return index + extent * is_less(index, 0);
  } else if (const auto* index = builder.graph()[indices.node()].as<graph::Index>()) {
    if (is_nonnegative(index->value) && is_nonnegative(extent - 1 - index->value)) {
      Substitution values;
      for (int axis = 0; axis < indices.rank(); ++axis) values[axis] = point[axis];
      return substitute(index->value, values);
    }
  }
  // Without an element to fall back on, a bad index could not be read safely.
  builder.require(extent - minimum(element_count(indices.shape()), 1),
                  "an index is out of range for a dimension of size 0");
  const Value wide = cast(indices, ElementType::int64);
  const Value limit = index_tensor(builder, wide.shape(), extent);
  inputs.push_back(is_clamped ? wide : map(Operation::checked_index, {wide, limit}));
  return Expr::lookup(static_cast<int>(inputs.size()) - 1, flatten(point, indices.shape()), extent);
}

/// The indices of one coordinate, from those whose last axis holds whole points.
Value coordinate_of_points(const Value& indices, int coordinate) {
  const Tensor* all = indices.constant();
  if (all == nullptr) return take(indices, indices.rank() - 1, coordinate);
  // Constants stay constants, whatever their size, so that regular ones can be recognised.
  Tensor one = Tensor::zeros(all->type, {all->shape.begin(), all->shape.end() - 1});
  for (int64_t position = 0, count = one.size(); position < count; ++position) {
    one.set(position, all->get(position * all->shape.back() + coordinate));
  }
  return {indices.builder(), std::move(one)};
}

int point_length(const Value& data, const Value& indices, int batch_rank) {
  const auto length = indices.rank() > batch_rank ? indices.size(-1).constant() : std::nullopt;
  if (!length || *length > data.rank() - batch_rank) {
    fail("expected indices whose last dimension is fixed and at most {}, found {}",
         data.rank() - batch_rank, describe(indices));
  }
  return static_cast<int>(*length);
}

/// Coordinates in `data` for a point of shape [axes of points..., remaining axes of data...].
Coordinates point_coordinates(const Value& data, const Value& indices, int batch_rank,
                              const Coordinates& point, std::vector<Value>& inputs) {
  const int outer_rank = indices.rank() - 1;
  Coordinates coordinates = part(point, 0, batch_rank);
  for (int step = 0; step < point_length(data, indices, batch_rank); ++step) {
    coordinates.push_back(indexed_coordinate(coordinate_of_points(indices, step),
                                             data.size(batch_rank + step),
                                             part(point, 0, outer_rank), inputs));
  }
  return join(coordinates, part(point, outer_rank));
}

Coordinates element_coordinates(const Value& data, const Value& indices, int axis,
                                std::vector<Value>& inputs) {
  const std::string mismatch =
      fmt::format("the indices {} do not fit in the data {}", describe(indices), describe(data));
  if (indices.rank() != data.rank()) fail("{}", mismatch);
  for (int other = 0; other < data.rank(); ++other) {
    if (other != axis) data.builder().require(data.size(other) - indices.size(other), mismatch);
  }
  Coordinates coordinates = axis_variables(indices.shape());
  coordinates[axis] = indexed_coordinate(indices, data.size(axis), coordinates, inputs);
  return coordinates;
}

Coordinates window_coordinates(const Shape& shape, const std::vector<Place>& places,
                               std::vector<Value>& inputs) {
  Coordinates coordinates;
  for (const auto& [offset, start, limit, is_checked] : places) {
    coordinates.push_back(offset);
    if (!start || (limit == 0 && !is_checked)) continue;
    Builder& builder = start.builder();
    const Value positions =
        is_checked ? start
                   : maximum(minimum(to_positions(start), index_scalar(builder, limit)), 0.0);
    const Coordinates point =
        broadcast_coordinates(builder, start.shape(), shape, axis_variables(shape));
    coordinates.back() =
        offset + indexed_coordinate(positions, limit + 1, point, inputs, !is_checked);
  }
  return coordinates;
}

Value gathered(const Shape& shape, Coordinates coordinates, const std::vector<Value>& inputs) {
  if (inputs.size() == 1) return view(inputs[0], shape, std::move(coordinates));
  return view(shape, {{{}, 0, std::move(coordinates)}}, inputs);
}

/// The updates, with exactly this shape.
Value conform_updates(const Value& data, const Value& updates, const Shape& shape) {
  if (updates.element() != data.element() || updates.rank() != std::ssize(shape)) {
    fail("expected updates of {}{}, found {}", name_of(data.element()), to_string(shape),
         describe(updates));
  }
  for (int axis = 0; axis < updates.rank(); ++axis) {
    data.builder().unify(
        shape[axis], updates.size(axis),
        fmt::format("the expected and actual sizes of the updates' axis {}", axis));
  }
  return view(updates, shape, axis_variables(shape));
}

Value scattered(Coordinates coordinates, std::optional<Operation> combiner,
                const std::vector<Value>& inputs, bool is_masked = false) {
  if (element_count(inputs[1].shape()) == 0) return inputs[0];
  if (combiner && inputs[0].element() == ElementType::boolean) combiner = on_booleans(*combiner);
  Builder& builder = inputs[0].builder();
  return {builder,
          builder.graph().scatter({std::move(coordinates), combiner, is_masked}, nodes_of(inputs))};
}

}  // namespace

std::vector<Expr> expressions_of(const Value& list) {
  constexpr int64_t kLongestList = 1 << 16;
  expect_integers(list);
  const auto count = element_count(list.shape()).constant();
  if (!count || *count > kLongestList) {
    fail("expected a list of a fixed length up to {}, found {}", kLongestList, describe(list));
  }
  Builder& builder = list.builder();
  const auto constant = evaluate(list);
  const Value flat = reshape(constant ? Value(builder, *constant) : list, {*count});
  std::vector<Expr> result;
  for (int64_t position = 0; position < *count; ++position) {
    if (flat.is_known()) {
      result.push_back(flat.content(position));
      continue;
    }
    constexpr int64_t kLimit = Expr::kLargestSymbol;
    const Value element = clamp(cast(take(flat, 0, position), ElementType::int64), -kLimit, kLimit);
    result.push_back(element.is_known() ? element.content(0)
                                        : builder.extent(element.node(), {-kLimit, kLimit}));
  }
  return result;
}

Shape sizes_of(const Value& list) {
  Shape sizes = expressions_of(list);
  for (Expr& size : sizes) {
    list.builder().require(size, fmt::format("the size {} is negative", to_string(size)));
    size = maximum(size, 0);
  }
  return sizes;
}

Value gather(const Value& data, const Value& indices, int axis) {
  const Shape shape =
      join(join(part(data.shape(), 0, axis), indices.shape()), part(data.shape(), axis + 1));
  check_limits(shape);
  const Coordinates point = axis_variables(shape);
  const int end = axis + indices.rank();
  std::vector<Value> inputs = {data};
  Coordinates coordinates = part(point, 0, axis);
  coordinates.push_back(
      indexed_coordinate(indices, data.size(axis), part(point, axis, end), inputs));
  return gathered(shape, join(coordinates, part(point, end)), inputs);
}

Value gather_elements(const Value& data, const Value& indices, int axis) {
  std::vector<Value> inputs = {data};
  Coordinates coordinates = element_coordinates(data, indices, axis, inputs);
  return gathered(indices.shape(), std::move(coordinates), inputs);
}

Value gather_points(const Value& data, const Value& indices, int batch_rank) {
  const int length = point_length(data, indices, batch_rank);
  for (int axis = 0; axis < batch_rank; ++axis) {
    data.builder().unify(data.size(axis), indices.size(axis), "the batch dimensions");
  }
  const Shape shape =
      join(part(indices.shape(), 0, indices.rank() - 1), part(data.shape(), batch_rank + length));
  check_limits(shape);
  std::vector<Value> inputs = {data};
  Coordinates coordinates =
      point_coordinates(data, indices, batch_rank, axis_variables(shape), inputs);
  return gathered(shape, std::move(coordinates), inputs);
}

Value scatter_elements(const Value& data, const Value& indices, const Value& updates, int axis,
                       std::optional<Operation> combiner) {
  std::vector<Value> inputs = {data, conform_updates(data, updates, indices.shape())};
  Coordinates coordinates = element_coordinates(data, indices, axis, inputs);
  return scattered(std::move(coordinates), combiner, inputs);
}

Value scatter_points(const Value& data, const Value& indices, const Value& updates,
                     std::optional<Operation> combiner) {
  const int length = point_length(data, indices, 0);
  const Shape shape =
      join(part(indices.shape(), 0, indices.rank() - 1), part(data.shape(), length));
  std::vector<Value> inputs = {data, conform_updates(data, updates, shape)};
  Coordinates coordinates = point_coordinates(data, indices, 0, axis_variables(shape), inputs);
  return scattered(std::move(coordinates), combiner, inputs);
}

Value gather_window(const Value& data, const Shape& shape, const std::vector<Place>& places) {
  check_limits(shape);
  if (element_count(shape) == 0) return view(data, shape, {});
  std::vector<Value> inputs = {data};
  Coordinates coordinates = window_coordinates(shape, places, inputs);
  return gathered(shape, std::move(coordinates), inputs);
}

Value scatter_window(const Value& data, const Value& updates, const std::vector<Place>& places,
                     std::optional<Operation> combiner, const Value& mask) {
  if (element_count(updates.shape()) == 0) return data;
  std::vector<Value> inputs = {data, conform_updates(data, updates, updates.shape())};
  if (mask && combiner) {
    const Operation operation =
        data.element() == ElementType::boolean ? on_booleans(*combiner) : *combiner;
    inputs[1] =
        select(mask, updates, scalar(data.builder(), identity_of(operation, data.element())));
  } else if (mask) {
    inputs.push_back(broadcast_to(mask, updates.shape()));
  }
  Coordinates coordinates = window_coordinates(updates.shape(), places, inputs);
  return scattered(std::move(coordinates), combiner, inputs, mask && !combiner);
}

Value along_rows(const Value& rows, const Value& positions) {
  std::vector<Place> places;
  for (const Expr& variable : axis_variables(positions.shape())) places.push_back({variable});
  places.back() = {0, positions, rows.size(-1) - 1};
  return gather_window(rows, positions.shape(), places);
}

Value to_positions(const Value& integers) {
  expect_integers(integers);
  const bool may_wrap = integers.element() == ElementType::uint64;
  return cast(may_wrap ? minimum(integers, 0x1p62) : integers, ElementType::int64);
}

Value checked_divisor(const Value& divisor, const Value& dividend) {
  if (!is_integer(divisor.element()) || element_count(dividend.shape()) == 0) return divisor;
  if (const auto same = uniform_element(divisor); same && same->bits != 0) return divisor;
  Builder& builder = divisor.builder();
  if (const Tensor* constant = divisor.constant()) {
    bool has_zero = false;
    for (int64_t position = 0, count = constant->size(); position < count; ++position)
      has_zero = has_zero || constant->get(position).bits == 0;
    if (!has_zero) return divisor;
  } else if (divisor.is_known()) {
    // Arithmetic on sizes stays symbolic.
    for (int64_t position = 0; position < element_count(divisor.shape()).offset(); ++position) {
      const Expr size = divisor.content(position);
      builder.require(maximum(size, -size) - minimum(element_count(dividend.shape()), 1),
                      describe_fault(kDivisionByZero, 1));
    }
    return divisor;
  }
  const Value fault = scalar(builder, Literal::from_integer(ElementType::int64, kDivisionByZero));
  const Value zeros = map(Operation::checked_index,
                          {select(equal(divisor, 0.0), fault, 0.0), index_scalar(builder, 1)});
  return divisor + cast(zeros, divisor.element());
}

Value true_positions(const Value& flags) {
  Builder& builder = flags.builder();
  const Value ones = cast(flags, ElementType::int64);
  const Value total = sum(ones, {0}, false);
  const auto fixed = evaluate(total);
  const Expr count = fixed              ? fixed->get(0).as_integer()
                     : total.is_known() ? total.content(0)
                                        : builder.extent(total.node(), {0, Expr::kLargestSymbol});
  // Each true position goes to its rank among them, from one on. The others go to slot zero.
  const Value slots = scan(Operation::add, ones, 0) * ones;
  const Value positions = positions_along(builder, flags.size(0));
  const Value base = broadcast_to(index_scalar(builder, 0), {count + 1});
  return slice(scatter_elements(base, slots, positions, 0, std::nullopt), 0, 1, count);
}

}  // namespace sessile::ops
