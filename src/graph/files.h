#pragma once

#include "base/mapped_file.h"
#include "graph/graph.h"

namespace sessile::graph {

/// The files in which its constants, and those of nested graphs, lie.
FileWatch files_of(const Graph& graph);

}  // namespace sessile::graph
