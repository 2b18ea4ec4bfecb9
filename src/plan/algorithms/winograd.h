#pragma once

#include "plan/planner.h"

// Winograd's minimal filtering. A convolution with a small window becomes a transform of input
// tiles, one matrix product for each element of a tile, and a transform back. That mixes the
// inputs of a tile, so a row of tiles with an outlier, an infinity or a NaN is computed directly.
namespace sessile::plan {

/// Whether the stage is such a convolution, and the cost model expects the transform to win.
bool prefers_winograd(const Stage& stage, const Plan& plan, const Options& options);

/// Rewrites those stages, which must be kernels of their own.
void apply_winograd(Plan& plan, const Options& options);

}  // namespace sessile::plan
