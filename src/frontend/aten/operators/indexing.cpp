#include "ops/indexing.h"

#include <algorithm>

#include "frontend/aten/registry.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::aten {
namespace {

using namespace ops;

/// Most operators do not count from the end, so a negative index is moved out of range.
Value strict(const Value& indices, const Expr& size) {
  if (!indices.is_known()) {
    const auto* formula = indices.builder().graph()[indices.node()].as<graph::Index>();
    if (formula != nullptr && is_nonnegative(formula->value)) return indices;
  }
  const Value wide = cast(indices, ElementType::int64);
  return select(less(wide, 0.0), wide - index_scalar(indices.builder(), size), wide);
}

/// NumPy's advanced indexing: the shape of the selection, and where its elements lie.
struct Selection {
  explicit Selection(Call& call) {
    const Value data = call.tensor();
    Values indices = call.tensors("indices");
    indices.resize(data.rank());
    Shape points;
    std::vector<int> indexed;
    for (int axis = 0; axis < data.rank(); ++axis) {
      if (!indices[axis]) {
        shape.push_back(data.size(axis));
        continue;
      }
      if (!is_signed_integer(indices[axis].element()))
        fail("a mask gives a shape that depends on values");
      points = broadcast_shapes(call.builder(), points, indices[axis].shape());
      indexed.push_back(axis);
    }
    if (indexed.empty()) fail("there is no index");
    // The axes of the indices take the place of the indexed ones, if those are neighbours.
    const int first = indexed.back() - indexed[0] + 1 == std::ssize(indexed) ? indexed[0] : 0;
    const int end = first + static_cast<int>(points.size());
    shape.insert(shape.begin() + first, points.begin(), points.end());
    check_limits(shape);
    const Coordinates point = axis_variables(shape);
    int next = 0;
    for (int axis = 0; axis < data.rank(); ++axis) {
      if (const Value& index = indices[axis]) {
        places.push_back({0, reshape(index, join(index.shape(), Shape(shape.size() - end, 1))),
                          data.size(axis) - 1, true});
      } else {
        places.push_back({point[next < first ? next : next + points.size()]});
        ++next;
      }
    }
  }

  Shape shape;
  std::vector<Place> places;
};

Value index_put(Call& call) {
  const Value data = call.tensor();
  Value updates = call.operand("values", call.element());
  const bool accumulates = call.flag("accumulate");
  const Values indices = call.tensors("indices");
  const auto is_given = [](const Value& index) { return static_cast<bool>(index); };
  const auto first = std::ranges::find_if(indices, is_given);
  if (std::ranges::count_if(indices, is_given) == 1 && first->element() == ElementType::boolean &&
      element_count(updates.shape()) == 1 && !accumulates) {
    const Shape later(data.rank() - first->rank() - (first - indices.begin()), 1);
    return select(reshape(*first, join(first->shape(), later)), as_scalar(updates), data);
  }
  const Selection selection(call);
  while (updates.rank() > std::ssize(selection.shape)) updates = squeeze(updates, {0});
  return scatter_window(data, broadcast_to(updates, selection.shape), selection.places,
                        accumulates ? std::optional(Operation::add) : std::nullopt);
}

/// Only filling takes indices that count from the end.
Value put_slices(Call& call, const Value& source, std::optional<Operation> combiner,
                 bool fills = false) {
  const Value data = call.ranked();
  const int axis = call.axis(data.rank());
  const Value indices =
      fills ? call.ranked("index") : strict(call.ranked("index"), data.size(axis));
  Shape shape = data.shape();
  shape[axis] = indices.size(0);
  std::vector<Place> places;
  for (const Expr& variable : axis_variables(shape)) places.push_back({variable});
  places[axis] = {0, along_axis(indices, axis, data.rank()), data.size(axis) - 1, true};
  const Value updates = fills ? broadcast_to(source, shape) : reshape(source, shape);
  return scatter_window(data, cast(updates, data.element()), places, combiner);
}

Value scatter(Call& call, std::string_view reduction) {
  const Value data = call.ranked();
  const int axis = call.axis(data.rank());
  const Value indices = strict(call.ranked("index"), data.size(axis));
  Value updates = call.has("src") ? call.ranked("src") : call.filling("value");
  const bool includes_self = !call.has("include_self") || call.flag("include_self");
  if (element_count(indices.shape()) == 0) return data;
  updates =
      view(updates, indices.shape(), part(axis_variables(indices.shape()), 0, updates.rank()));
  const auto apply = [&](const Value& base, const Value& terms, std::optional<Operation> combiner) {
    return scatter_elements(base, indices, broadcast_to(terms, indices.shape()), axis, combiner);
  };
  if (reduction.empty()) return apply(data, updates, std::nullopt);
  static const std::map<std::string_view, Operation> kOperations = {
      {"add", Operation::add},       {"sum", Operation::add},
      {"mean", Operation::add},      {"multiply", Operation::multiply},
      {"prod", Operation::multiply}, {"amax", Operation::maximum},
      {"amin", Operation::minimum}};
  if (!kOperations.contains(reduction)) fail("this reduction is not supported");
  const Operation operation = kOperations.at(reduction);
  Value base = widen(data);
  if (!includes_self)
    base =
        apply(base, scalar(call.builder(), identity_of(operation, base.element())), std::nullopt);
  Value result = apply(base, widen(updates), operation);
  if (reduction != "mean") return result;
  const Value one = index_scalar(call.builder(), 1);
  const Value counts =
      apply(broadcast_to(index_scalar(call.builder(), includes_self ? 1 : 0), data.shape()), one,
            Operation::add);
  const Value divisor = cast(maximum(counts, one), result.element());
  return (is_float(result.element()) ? result : result - floor_remainder(result, divisor)) /
         divisor;
}

/// The places that the mask marks take the source's elements in turn.
Value masked_scatter(Call& call) {
  const auto flat = [](const Value& value) {
    return reshape(value, {element_count(value.shape())});
  };
  const Value mask = flat(broadcast_to(call.tensor("mask"), call.shape()));
  const Value turns = maximum(scan(Operation::add, cast(mask, ElementType::int64), 0) - 1.0, 0.0);
  const Value source = flat(call.tensor("source"));
  if (!is_nonnegative(source.size(0) - 1)) fail("its source may be empty");
  return reshape(
      select(mask, gather(source, turns, 0), flat(broadcast_to(call.tensor(), call.shape()))),
      call.shape());
}

}  // namespace

void add_indexing(Registry& registry) {
  const auto add = [&](std::string_view names, std::function<Value(Call&)> translation) {
    registry.add(names, std::move(translation), true);
  };
  add("embedding", [](Call& call) {
    call.ignore({"padding_idx", "scale_grad_by_freq", "sparse"});
    const Value table = call.tensor("weight");
    return gather(table, strict(call.tensor("indices"), table.size(0)), 0);
  });
  add("index_select", [](Call& call) {
    const int axis = call.axis(call.ranked().rank());
    return gather(call.ranked(), strict(call.ranked("index"), call.ranked().size(axis)), axis);
  });
  add("gather", [](Call& call) {
    call.ignore({"sparse_grad"});
    const int axis = call.axis(call.ranked().rank());
    const Value indices = strict(call.ranked("index"), call.ranked().size(axis));
    return element_count(indices.shape()) == 0 ? indices
                                               : gather_elements(call.ranked(), indices, axis);
  });
  add("index.Tensor _unsafe_index.Tensor", [](Call& call) {
    const Selection selection(call);
    return gather_window(call.tensor(), selection.shape, selection.places);
  });
  add("index_put _unsafe_index_put", index_put);
  add("index_copy", [](Call& call) { return put_slices(call, call.tensor("source"), {}); });
  add("index_fill.int_Scalar index_fill.int_Tensor",
      [](Call& call) { return put_slices(call, call.filling("value"), {}, true); });
  add("index_add", [](Call& call) {
    Value source = call.operand("source");
    const bool is_boolean = source.element() == ElementType::boolean;
    if (call.known_number("alpha") != 1)
      source = is_boolean ? source & call.operand("alpha") : source * call.operand("alpha");
    return put_slices(call, source, is_boolean ? Operation::bitwise_or : Operation::add);
  });
  add("scatter.src scatter.value", [](Call& call) { return scatter(call, ""); });
  add("masked_scatter", masked_scatter);
  add("scatter_add", [](Call& call) { return scatter(call, "add"); });
  add("scatter.reduce scatter.value_reduce scatter_reduce.two",
      [](Call& call) { return scatter(call, call.text("reduce")); });
}

}  // namespace sessile::aten
