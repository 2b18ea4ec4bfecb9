#pragma once

#include <memory>
#include <string>

#include "base/cpu_target.h"
#include "loop/function.h"

namespace sessile::cpu {

/// Registers LLVM's x86 and AArch64 back ends, once.
void initialize_llvm();
/// Differs between any two builds that might turn one function into different code.
std::string compiler_version();

/// Turns functions into machine code for any target. One thread uses it at a time.
class Compiler {
 public:
  enum class Format : uint8_t { object, assembly, llvm };

  explicit Compiler(const CpuTarget& target);
  ~Compiler();

  /// The object defines `name` as a `runtime::HostKernel`, and needs only `library_functions`.
  std::string compile(const loop::Function& function, const std::string& name,
                      Format format = Format::object);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sessile::cpu
