#pragma once

// One schedule does not suit one token and thousands. Where a kernel's rows are open, it becomes a
// few kernels under conditions, of which a run launches one.

#include "backend/gpu/target.h"
#include "plan/ir/plan.h"

namespace sessile::gpu {

/// The kernel itself, unless it is a product or attention with open rows.
std::vector<plan::Kernel> alternatives_of(const plan::Kernel& kernel, const plan::Plan& plan,
                                          const Target& target);

}  // namespace sessile::gpu
