#include "backend/isa/compiler/select/layouts.h"

#include <algorithm>

#include "ops/elementwise.h"
#include "ops/movement.h"

namespace sessile::isa {
namespace {

Shape shape_of(const Layout& layout) {
  Shape shape;
  for (const Split& split : layout) shape.emplace_back(split.extent);
  return shape;
}

/// How many coordinates of the axis the layout has room for.
int64_t span_of(const Layout& layout, int axis) {
  int64_t span = 1;
  for (const Split& split : layout) {
    if (split.axis == axis) span = std::max(span, split.divisor * split.extent);
  }
  return span;
}

Coordinates split_coordinates(const Layout& layout, const Coordinates& at, const Expr& repeat) {
  Coordinates result;
  for (const auto& [axis, divisor, extent] : layout) {
    if (axis == Split::kRepeats) {
      result.push_back(repeat);
    } else {
      const Expr digits = at[axis] / divisor;
      result.push_back(divisor * extent == span_of(layout, axis) ? digits : digits % extent);
    }
  }
  return result;
}

/// Whether the coordinate goes on where the element is no longer wanted. Any other stays in range,
/// whatever its interval says: the last tile of a ragged loop is cut short.
bool overshoots(const Expr& coordinate, const Element& element) {
  bool found = false;
  for (const Expr& condition : ops::join(element.wanted, element.real)) {
    visit_atoms(condition, [&](const Atom& atom) {
      found = found ||
              (atom->kind == AtomKind::variable && depends_on(coordinate, Expr::from_atom(atom)));
    });
  }
  return found;
}

int64_t reach_of(const graph::Node& node, const Element& element, int axis) {
  const Expr& coordinate = element.at[axis];
  const int64_t size = node.type.shape[axis].offset();
  return overshoots(coordinate, element) ? std::max(size, coordinate.interval().upper + 1) : size;
}

/// The digits along which the element does not change.
Coordinates idle_digits(const Element& element, Coordinates variables) {
  std::erase_if(variables,
                [&](const Expr& each) { return each.constant() || element.depends_on(each); });
  return variables;
}

NodeId laid_out(graph::Graph& graph, NodeId node, const Layout& layout) {
  const graph::TensorType type = graph[node].type;
  const Shape shape = shape_of(layout);
  const Coordinates digits = axis_variables(shape);
  Piece inside{{}, 0, Coordinates(type.shape.size())};
  for (size_t position = 0; position < layout.size(); ++position) {
    const auto& [axis, divisor, extent] = layout[position];
    if (axis != Split::kRepeats)
      inside.coordinates[axis] = inside.coordinates[axis] + digits[position] * divisor;
  }
  for (size_t axis = 0; axis < type.shape.size(); ++axis) {
    const Expr condition = type.shape[axis] - 1 - inside.coordinates[axis];
    if (!is_nonnegative(condition)) inside.guard.push_back(condition);
  }
  if (inside.guard.empty()) return graph.view(shape, {inside}, {node});
  return graph.view(shape, {inside, {{}, 1, {}}},
                    {node, graph.constant(Tensor::scalar({type.element, 0}))});
}

}  // namespace

std::vector<int64_t> Stored::shape() const {
  if (is_packed) return {element_count(shape_of(layout)).offset() / 2};
  std::vector<int64_t> sizes;
  for (const Split& split : layout) sizes.push_back(split.extent);
  return sizes;
}

Layout natural_layout(const graph::Node& node) {
  Layout layout;
  for (const Expr& size : node.type.shape)
    layout.push_back({static_cast<int>(layout.size()), 1, size.offset()});
  return layout;
}

std::vector<Layout> layouts_for(const graph::Node& node, const Element& element,
                                const Coordinates& variables) {
  const auto rank = static_cast<int>(element.at.size());
  Layout permuted;
  for (int axis = 0; axis < rank; ++axis) {
    // An axis that is read at zero alone, as a broadcast one is, needs no more.
    permuted.push_back(
        {axis, 1,
         element.at[axis] == 0 && element.real.empty() ? 1 : reach_of(node, element, axis)});
  }
  Layout blocked = permuted;
  Layout block;
  bool can_block = true;
  for (const Expr& variable : variables) {
    if (variable.constant()) continue;
    const auto is_moved = [&](const Split& split) {
      return split.axis != Split::kRepeats && depends_on(element.at[split.axis], variable);
    };
    const auto moved = std::ranges::stable_partition(permuted, std::not_fn(is_moved));
    const int64_t extent = extent_of(variable).offset();
    if (moved.empty()) {
      block.push_back(permuted.emplace_back(Split{Split::kRepeats, 1, extent}));
      continue;
    }
    const int axis = moved.front().axis;
    const int64_t weight = stride_of(element.at[axis], variable).value_or(0).constant().value_or(0);
    can_block = can_block && moved.size() == 1 && weight > 0;
    block.push_back({axis, std::max<int64_t>(weight, 1), extent});
  }
  for (Split& outer : blocked) {
    int64_t covered = 1;
    for (const Split& split : block) covered *= split.axis == outer.axis ? split.extent : 1;
    can_block = can_block && covered == span_of(block, outer.axis);
    outer = {outer.axis, covered, (outer.extent + covered - 1) / covered};
  }
  std::ranges::copy(block, std::back_inserter(blocked));
  for (Layout* layout : {&permuted, &blocked})
    std::erase_if(*layout, [](const Split& split) { return split.extent == 1; });
  if (!can_block || blocked.size() > kLargestRank) return {permuted};
  return {permuted, blocked};
}

std::optional<Whereabouts> find_in(const Layout& layout, const graph::Node& node,
                                   const Element& element, const Expr& piece,
                                   const Coordinates& variables) {
  Guard unmet = element.real;
  for (int axis = 0; axis < std::ssize(element.at); ++axis) {
    const Expr& coordinate = element.at[axis];
    if (overshoots(coordinate, element) &&
        (coordinate.interval().lower < 0 || coordinate.interval().upper >= span_of(layout, axis)))
      return std::nullopt;
    if (coordinate != 0 && span_of(layout, axis) < node.type.shape[axis].offset())
      return std::nullopt;
    std::erase(unmet, node.type.shape[axis] - 1 - coordinate);
  }
  if (!unmet.empty()) return std::nullopt;

  const Coordinates all = ops::join({piece}, variables);
  Expr repeat = 0;
  if (const auto repeats = std::ranges::count(layout, Split::kRepeats, &Split::axis); repeats > 0) {
    const Coordinates idle = idle_digits(element, all);
    if (repeats > 1 || idle.size() > 1) return std::nullopt;
    if (!idle.empty()) repeat = idle[0];
    if (repeat.interval().upper >= std::ranges::find(layout, Split::kRepeats, &Split::axis)->extent)
      return std::nullopt;
  }
  const std::optional<Linear> linear =
      linearize(flatten(split_coordinates(layout, element.at, repeat), shape_of(layout)), all);
  if (!linear) return std::nullopt;
  const int64_t bytes = size_of(node.type.element);
  Whereabouts found{linear->offset * bytes};
  for (const Linear::Digit& digit : linear->digits) {
    if (digit.variable != kPieceVariable) {
      append(found.runs, {digit.extent, digit.stride * bytes});
    } else if (digit.extent == extent_of(piece)) {
      found.advance = digit.stride * bytes;
    } else {
      return std::nullopt;
    }
  }
  append(found.runs, {bytes, 1});
  return found;
}

NodeId pack(ops::Builder& builder, NodeId node, const Stored& stored) {
  const ops::Value whole(builder, laid_out(builder.graph(), node, stored.layout));
  if (!stored.is_packed) return whole.node();
  const ops::Value pairs = reshape(whole, {stored.shape()[0], 2});
  return ((take(pairs, 1, 0) & scalar_like(pairs, 15)) | take(pairs, 1, 1) * 16.0).node();
}

NodeId unpack(ops::Builder& builder, NodeId packed, const Stored& stored, const Shape& shape) {
  ops::Value whole(builder, packed);
  if (stored.is_packed) {
    whole = unsqueeze(whole, {1});
    whole = reshape(ops::concatenate({whole & scalar_like(whole, 15), whole / 16.0}, 1),
                    shape_of(stored.layout));
  }
  return plain_view(whole, shape, split_coordinates(stored.layout, axis_variables(shape), 0))
      .node();
}

}  // namespace sessile::isa
