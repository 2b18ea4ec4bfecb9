#pragma once

#include "backend/cpu/codegen/instruction_set.h"
#include "loop/function.h"

namespace sessile::cpu {

/// The same function in operations that the target has instructions for. Narrow floats are then
/// only moved and converted, booleans take no arithmetic, and vector math is spelled out.
loop::Function legalize(const loop::Function& function, const InstructionSet& instructions);

}  // namespace sessile::cpu
