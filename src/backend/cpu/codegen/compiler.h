#pragma once

#include <memory>
#include <string>

#include "base/cpu_target.h"
#include "loop/function.h"

namespace sessile::cpu {

/// Differs between any two builds that might turn one function into different code.
std::string compiler_version();

/// Turns functions into machine code for any target. One thread uses it at a time, and none
/// after it has run out of memory.
class Compiler {
 public:
  enum class Format : uint8_t { object, assembly, llvm };

  explicit Compiler(const CpuTarget& target);
  ~Compiler();

  /// The object defines `name` as a `runtime::HostKernel`, and needs only `library_functions`.
  std::string compile(const loop::Function& function, const std::string& name,
                      Format format = Format::object);

 private:
  std::string translate(const loop::Function& function, const std::string& name, Format format);

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sessile::cpu
