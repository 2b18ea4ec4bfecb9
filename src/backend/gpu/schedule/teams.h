#pragma once

// The schedule of every kernel but a contraction. A team of threads takes one value of the shared
// variables, or one vector of a lone stage's results, and a block holds one team or several.

#include "backend/gpu/target.h"
#include "loop/kernel_builder.h"

namespace sessile::gpu {

/// The local buffers that a kernel writes.
std::vector<plan::BufferId> locals_of(const plan::Kernel& kernel, const plan::Plan& plan);

/// Into how many parts a lone stage's reduction should be split to keep the processors busy.
int64_t parts_for_teams(const plan::Stage& stage, const Target& target);

loop::Launch lower_teams(const plan::Kernel& kernel, const plan::Plan& plan, const Target& target);

}  // namespace sessile::gpu
