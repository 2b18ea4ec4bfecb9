#pragma once

#include "plan/ir/plan.h"

namespace sessile::cpu {

/// Gives quantised products with int8 weights a left operand of uint8, where they had one of int16.
/// It runs before packing, on targets that multiply four such pairs in one step.
void narrow_to_bytes(plan::Plan& plan);

}  // namespace sessile::cpu
