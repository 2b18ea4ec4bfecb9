#pragma once

#include "graph/graph.h"

namespace sessile::graph {

/// The nodes from `begin` up to `end` as a graph, for finding the part of a model that is at fault.
/// Its outputs are the values that the rest would read. Its inputs are the source's own, and the
/// outputs of the excerpt that ends at `begin`, by the same names. Views, and terms too many to
/// store, are computed by whoever reads them.
Graph excerpt(const Graph& source, NodeId begin, NodeId end);

}  // namespace sessile::graph
