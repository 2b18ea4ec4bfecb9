#pragma once

#include "graph/graph.h"

namespace sessile::graph {

/// The graph with only the last position of one output along an axis, which must not be empty. The
/// maps and sums that lead to that output compute no more than that.
Graph with_last_position(const Graph& source, int output, int axis);

}  // namespace sessile::graph
