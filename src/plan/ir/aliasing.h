#pragma once

#include "plan/ir/plan.h"

namespace sessile::plan {

/// Raises `InternalError` unless each read of a buffer that is updated in place finds the elements
/// of the tensor that it meant. It does not look into nested plans.
void verify_aliasing(const Plan& plan);

}  // namespace sessile::plan
