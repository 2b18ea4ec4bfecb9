#include "backend/cpu/codegen/compiler.h"

#include <llvm-c/Analysis.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>

#include <mutex>

#include "backend/cpu/codegen/emitter.h"
#include "backend/cpu/codegen/legalize.h"
#include "backend/cpu/codegen/llvm_handles.h"

namespace sessile::cpu {
namespace {

// Schedules have already vectorised, unrolled and hoisted. More passes only cost time.
constexpr const char* kPasses = "function(mem2reg,early-cse)";

LLVMTargetMachineRef create_machine(const CpuTarget& target) {
  initialize_llvm();
  LLVMTargetRef back_end = nullptr;
  char* message = nullptr;
  if (LLVMGetTargetFromTriple(target.triple.c_str(), &back_end, &message)) {
    throw InternalError(take_message(message));
  }
  // No particular processor is named, so that the code is right wherever the features are.
  return LLVMCreateTargetMachine(
      back_end, target.triple.c_str(), InstructionSet(target).is_arm ? "generic" : "x86-64",
      target.features.c_str(), LLVMCodeGenLevelDefault, LLVMRelocPIC, LLVMCodeModelSmall);
}

}  // namespace

void initialize_llvm() {
  static std::once_flag once;
  std::call_once(once, [] {
    LLVMInitializeX86TargetInfo();
    LLVMInitializeX86Target();
    LLVMInitializeX86TargetMC();
    LLVMInitializeX86AsmPrinter();
    LLVMInitializeAArch64TargetInfo();
    LLVMInitializeAArch64Target();
    LLVMInitializeAArch64TargetMC();
    LLVMInitializeAArch64AsmPrinter();
  });
}

std::string compiler_version() {
  unsigned major = 0;
  unsigned minor = 0;
  unsigned patch = 0;
  LLVMGetVersion(&major, &minor, &patch);
  return fmt::format("LLVM {}.{}.{}, generator {}", major, minor, patch, SESSILE_GENERATOR_DIGEST);
}

struct Compiler::State {
  CpuTarget target;
  Owned<LLVMTargetMachineRef, LLVMDisposeTargetMachine> machine{create_machine(target)};
  Owned<LLVMTargetDataRef, LLVMDisposeTargetData> layout{LLVMCreateTargetDataLayout(machine.get())};
  Owned<LLVMContextRef, LLVMContextDispose> context{LLVMContextCreate()};
  Owned<LLVMPassBuilderOptionsRef, LLVMDisposePassBuilderOptions> options{
      LLVMCreatePassBuilderOptions()};
};

Compiler::Compiler(const CpuTarget& target) : state_(new State{target}) {}

Compiler::~Compiler() = default;

std::string Compiler::compile(const loop::Function& function, const std::string& name,
                              Format format) {
  const Owned<LLVMModuleRef, LLVMDisposeModule> module(
      LLVMModuleCreateWithNameInContext("sessile", state_->context.get()));
  LLVMSetTarget(module.get(), state_->target.triple.c_str());
  LLVMSetModuleDataLayout(module.get(), state_->layout.get());
  const InstructionSet instructions(state_->target);
  emit(legalize(function, instructions), name, instructions, module.get());

  // LLVM would end the process at ill-formed IR.
  char* message = nullptr;
  const bool is_broken = LLVMVerifyModule(module.get(), LLVMReturnStatusAction, &message);
  const std::string faults = take_message(message);
  if (is_broken) throw InternalError("ill-formed LLVM IR: " + faults);

  check(LLVMRunPasses(module.get(), kPasses, state_->machine.get(), state_->options.get()));
  if (format == Format::llvm) return take_message(LLVMPrintModuleToString(module.get()));

  LLVMMemoryBufferRef code = nullptr;
  if (LLVMTargetMachineEmitToMemoryBuffer(
          state_->machine.get(), module.get(),
          format == Format::object ? LLVMObjectFile : LLVMAssemblyFile, &message, &code)) {
    throw InternalError(take_message(message));
  }
  const Owned<LLVMMemoryBufferRef, LLVMDisposeMemoryBuffer> owner(code);
  return {LLVMGetBufferStart(code), LLVMGetBufferSize(code)};
}

}  // namespace sessile::cpu
