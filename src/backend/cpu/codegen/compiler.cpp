#include "backend/cpu/codegen/compiler.h"

#include <llvm-c/Analysis.h>
#include <llvm-c/Support.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <llvm/Support/ErrorHandling.h>

#include <array>
#include <mutex>
#include <new>
#include <tuple>

#include "backend/cpu/codegen/emitter.h"
#include "backend/cpu/codegen/legalize.h"
#include "backend/cpu/codegen/llvm_handles.h"

namespace sessile::cpu {
namespace {

// Schedules have already vectorised, unrolled and hoisted. More passes only cost time.
constexpr const char* kPasses = "function(mem2reg,early-cse)";

void initialize_llvm() {
  static std::once_flag once;
  std::call_once(once, [] {
    // It would otherwise end the process.
    llvm::install_bad_alloc_error_handler([](void*, const char*, bool) { throw std::bad_alloc(); });
    // The emitter reduces the strength of what matters itself.
    const std::array words = {"sessile", "-disable-lsr"};
    LLVMParseCommandLineOptions(words.size(), words.data(), "");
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
  Owned<LLVMModuleRef, LLVMDisposeModule> module;
};

Compiler::Compiler(const CpuTarget& target) : state_(new State{target}) {}

Compiler::~Compiler() = default;

std::string Compiler::compile(const loop::Function& function, const std::string& name,
                              Format format) {
  try {
    state_->module.reset(LLVMModuleCreateWithNameInContext("sessile", state_->context.get()));
    return translate(function, name, format);
  } catch (const std::bad_alloc&) {
    // LLVM does not tidy up after exceptions, so what it was changing cannot even be freed.
    std::ignore = state_.release();
    throw;
  }
}

std::string Compiler::translate(const loop::Function& function, const std::string& name,
                                Format format) {
  LLVMModuleRef module = state_->module.get();
  LLVMSetTarget(module, state_->target.triple.c_str());
  LLVMSetModuleDataLayout(module, state_->layout.get());
  const InstructionSet instructions(state_->target);
  emit(legalize(function, instructions), name, instructions, module);

  // LLVM would end the process at ill-formed IR.
  char* message = nullptr;
  const bool is_broken = LLVMVerifyModule(module, LLVMReturnStatusAction, &message);
  const std::string faults = take_message(message);
  if (is_broken) throw InternalError("ill-formed LLVM IR: " + faults);

  check(LLVMRunPasses(module, kPasses, state_->machine.get(), state_->options.get()));
  if (format == Format::llvm) return take_message(LLVMPrintModuleToString(module));

  LLVMMemoryBufferRef code = nullptr;
  if (LLVMTargetMachineEmitToMemoryBuffer(
          state_->machine.get(), module,
          format == Format::object ? LLVMObjectFile : LLVMAssemblyFile, &message, &code)) {
    throw InternalError(take_message(message));
  }
  const Owned<LLVMMemoryBufferRef, LLVMDisposeMemoryBuffer> owner(code);
  return {LLVMGetBufferStart(code), LLVMGetBufferSize(code)};
}

}  // namespace sessile::cpu
