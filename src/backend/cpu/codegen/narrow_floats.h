#pragma once

#include "backend/cpu/codegen/instruction_set.h"
#include "backend/cpu/codegen/number.h"

namespace sessile::cpu {

/// A narrow float as float32. Any other value is returned as it is.
Number widen(Number value, const InstructionSet& instructions);
/// A float32 rounded to the nearest float16 or bfloat16.
Number narrow(Number value, ElementType element, const InstructionSet& instructions);

}  // namespace sessile::cpu
