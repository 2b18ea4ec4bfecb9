#pragma once

#include <span>

#include "backend/cpu/codegen/instruction_set.h"
#include "backend/cpu/codegen/number.h"

namespace sessile::cpu {

/// Whether some target lacks an instruction for this operation on floats.
bool needs_expansion(Operation operation);

/// Such an operation on float32 or float64, in terms of what the target has instructions for, with
/// no branch. Only float64's remainder and transcendental functions are left to the C library.
Number expand_float_operation(Operation operation, std::span<const Number> operands,
                              const InstructionSet& instructions);

}  // namespace sessile::cpu
