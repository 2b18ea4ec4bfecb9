#pragma once

#include <string>

#include "graph/graph.h"

namespace sessile::graph {

/// "float32[2, batch]"
std::string to_string(const TensorType& type);

/// One node a line, for people to read. Large constants are left out.
std::string to_string(const Graph& graph);

}  // namespace sessile::graph
