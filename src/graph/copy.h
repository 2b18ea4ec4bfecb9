#pragma once

#include <map>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace sessile::graph {

/// Adds the nodes and requirements of `source`, with `arguments` for its parameters, whose types
/// they must have. Gives the new node for each old one. `known` has nodes that need no copy.
std::vector<NodeId> copy_into(Graph& target, const Graph& source,
                              const std::vector<NodeId>& arguments,
                              const std::map<NodeId, NodeId>& known = {});

/// The graph with constants in the place of the parameters of these names.
Graph with_constants(const Graph& source, const std::map<std::string, Tensor>& values);

/// The graph with these sizes in the place of some of its symbols, by number. Raises `Error` if
/// they break one of its requirements.
Graph with_sizes(const Graph& source, const std::map<int, Expr>& sizes);

/// The graph with constants for the open dimensions of inputs that it requires to equal them, as
/// attention does the size of a cache's heads.
Graph with_required_sizes(const Graph& source);

/// The graph with the same random numbers in every run.
Graph with_fixed_draws(const Graph& source);

/// One more than the largest number of a symbol that it, or a graph nested in it, defines.
int count_symbols(const Graph& graph);

}  // namespace sessile::graph
