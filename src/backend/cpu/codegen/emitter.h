#pragma once

#include <llvm-c/Types.h>

#include <string>

#include "backend/cpu/codegen/instruction_set.h"
#include "loop/function.h"

namespace sessile::cpu {

/// Adds a legalised function to the module, as a `runtime::HostKernel` of that name. Its variables
/// are stack slots, which a pass must promote to registers.
void emit(const loop::Function& function, const std::string& name,
          const InstructionSet& instructions, LLVMModuleRef module);

}  // namespace sessile::cpu
