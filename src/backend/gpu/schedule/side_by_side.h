#pragma once

// Small kernels cost more to launch than to run, so independent ones share a launch. Such a kernel
// has no shared variables, and each of its independent parts gets blocks of its own.

#include <vector>

#include "backend/gpu/target.h"
#include "plan/ir/plan.h"

namespace sessile::gpu {

/// Moves kernels into earlier ones that they do not depend on.
void join_independent_kernels(plan::Plan& plan, const Target& target);

/// Kernels that may run at the same time, and together do what this one does.
std::vector<plan::Kernel> independent_parts(const plan::Kernel& kernel);

}  // namespace sessile::gpu
