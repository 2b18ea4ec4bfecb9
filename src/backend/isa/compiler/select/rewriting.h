#pragma once

// Formulas in the operations that an accelerator has.

#include "backend/isa/compiler/select/repertoire.h"
#include "ops/value.h"

namespace sessile::isa {

/// Wherever the exact formula of an approximation that the description allows is found.
graph::Graph apply_approximations(const graph::Graph& graph, const std::vector<Rule>& rules);
/// Spells operations that no instruction has in others, where that is exact.
graph::Graph apply_identities(const graph::Graph& graph, const Repertoire& repertoire);

/// Copies a graph, with what `rewrite` gives in the place of each node for which it gives a value.
/// It gets the copies of the earlier nodes.
using Rewrite = std::function<ops::Value(ops::Builder&, NodeId, const std::vector<NodeId>& copies)>;
graph::Graph rewrite_nodes(const graph::Graph& source, const Rewrite& rewrite);

}  // namespace sessile::isa
