#pragma once

#include "graph/graph.h"

namespace sessile::graph {

/// The limit on a view or a map, which need never be stored: the terms of a product are one.
inline constexpr int64_t kLargestVirtualElements = int64_t{1} << 50;

/// Checks a node whose inputs are in the graph. A rank or a size past the limits raises `Error`,
/// and anything else that is wrong raises `InternalError`.
void verify(const Graph& graph, const Node& node);

/// Raises `Error` if a tensor of this shape is too large to store.
void verify_storable(const Shape& shape);

/// Checks every node, nested graphs included, and that symbols are defined before they are used.
void verify(const Graph& graph);

}  // namespace sessile::graph
