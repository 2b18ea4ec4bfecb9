#pragma once

#include "backend/gpu/target.h"

namespace sessile::driver {

/// Applies the private switches with which tests and benchmarks try both sides of a choice:
/// _SESSILE_CUBLAS (never, faster, always) and _SESSILE_OVERLAP (never, always).
gpu::Target with_cuda_trials(gpu::Target target);

}  // namespace sessile::driver
