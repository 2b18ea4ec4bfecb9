#pragma once

// Puts kernels together as programs, and the rest as graphs for the host.

#include "backend/isa/compiler/offload.h"

namespace sessile::isa {

/// The loops and branches whose bodies have programs, by node.
using Controls = std::map<NodeId, Offload::Control>;

Offload assemble(const Terms& terms, const Repertoire& repertoire,
                 std::vector<Assignment> assignments, Controls controls, int64_t first_address);

}  // namespace sessile::isa
