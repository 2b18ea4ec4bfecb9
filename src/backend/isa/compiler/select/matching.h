#pragma once

// Compares the semantics of an instruction with a tile.

#include "backend/isa/compiler/select/tiles.h"

namespace sessile::isa {

/// Whether a pattern computes nothing, so that its types do not matter.
bool only_moves(const graph::Graph& graph);

/// Whether the operations agree, whatever the sizes and coordinates. If not, nothing matches.
bool might_match(const Terms& pattern, const Terms& terms, const Element& goal);

/// Each way in which the output of `pattern`, the semantics of an instruction, can be `goal`. A way
/// is a tile for each of the pattern's parameters.
std::vector<std::vector<Tile>> match(const Terms& pattern, const Terms& terms, const Tile& goal);

}  // namespace sessile::isa
