#pragma once

#include <vector>

#include "graph/graph.h"

namespace sessile::graph {

/// The definition of what a graph means. It is slow, and serves only tests and the importers' need
/// to know small constants. Float reductions accumulate in float64.
std::vector<Tensor> interpret(const Graph& graph, const std::vector<Tensor>& inputs);

/// The value of a node that depends on no parameter and no symbol.
Tensor interpret_constant(const Graph& graph, NodeId node);

}  // namespace sessile::graph
