#include "backend/isa/compiler/select/joins.h"

#include <algorithm>

namespace sessile::isa {

std::optional<Join> as_join(const Terms& terms, NodeId id) {
  const graph::Node& node = terms.graph()[id];
  const auto* view = node.as<graph::View>();
  if (view == nullptr || view->map.size() < 2 || !std::ranges::all_of(view->map, is_closed))
    return std::nullopt;
  Join join;
  const Coordinates axes = axis_variables(node.type.shape);
  for (const Piece& piece : view->map) {
    const NodeId source = node.inputs[piece.source];
    const Shape& shape = terms.graph()[source].type.shape;
    if (shape.empty() && terms.uniform(source) &&
        join.fill.value_or(*terms.uniform(source)) == *terms.uniform(source)) {
      join.fill = terms.uniform(source);
      continue;
    }
    if (shape.size() != axes.size() || element_count(shape) == 0) return std::nullopt;
    Join::Part& part = join.parts.emplace_back(Join::Part{source});
    Coordinates within = axis_variables(shape);
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      const Expr& origin = part.origin.emplace_back(axes[axis] - piece.coordinates[axis]);
      if (!origin.constant() || origin.offset() < 0 ||
          !is_nonnegative(node.type.shape[axis] - origin - shape[axis]))
        return std::nullopt;
      within[axis] = within[axis] + origin;
    }
    // Within its box it must win, and outside it cannot, for its coordinates would be out of range.
    const auto guard_there = [&](const Piece& each) {
      return simplify(substitute(each.guard, substitution_of(within)));
    };
    if (guard_there(piece) != Guard() ||
        std::any_of(view->map.data(), &piece,
                    [&](const Piece& each) { return guard_there(each).has_value(); }))
      return std::nullopt;
  }
  return join;
}

}  // namespace sessile::isa
