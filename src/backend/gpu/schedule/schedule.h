#pragma once

#include "backend/gpu/target.h"
#include "loop/kernel_builder.h"
#include "plan/planner.h"

namespace sessile::gpu {

plan::Options planner_options(const Target& target);

/// Fits this plan, and those nested in it, to a GPU: packs weights, splits reductions that would
/// leave processors idle, and moves local buffers that are too large to the workspace. It runs
/// once, before `lower`.
void prepare(plan::Plan& plan, const Target& target);

/// Each task of the launch is a block of threads.
loop::Launch lower(const plan::Kernel& kernel, const plan::Plan& plan, const Target& target);

}  // namespace sessile::gpu
