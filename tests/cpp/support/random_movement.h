#pragma once

#include "support/random_graph.h"

namespace sessile::testing {

/// Chains of data movement, scatters and caches between compute operators, built as an importer
/// builds them. Values are read again after they were updated, and outputs may be views of inputs.
RandomGraph random_movement(uint64_t seed);

}  // namespace sessile::testing
