#pragma once

#include <map>

#include "graph/graph.h"

namespace sessile::graph {

/// The symbols that the graph shrinks so far that their typical size would leave almost nothing,
/// such as the samples of a waveform. Each is given, by number, with a larger typical size.
std::map<int, Expr> enlarged_symbols(const Graph& graph);

}  // namespace sessile::graph
