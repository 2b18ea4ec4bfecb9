#pragma once

#include <set>
#include <utility>

#include "graph/graph.h"

namespace sessile::isa {

/// Puts each contraction in the form that a matrix unit can read. A window's padding becomes a
/// tensor of its own, under a plain view. A product of dequantised bytes becomes one of the bytes
/// themselves, with a signedness from `factor_types`, and is corrected and scaled afterwards.
graph::Graph expose_products(const graph::Graph& graph,
                             const std::set<std::pair<ElementType, ElementType>>& factor_types);

}  // namespace sessile::isa
