#pragma once

// Which products cuBLASLt computes.

#include <optional>
#include <string>
#include <unordered_map>

#include "backend/gpu/target.h"
#include "loop/kernel_builder.h"
#include "runtime/cuda/kernel.h"

namespace sessile::gpu {

/// Answers if all of the stage's maps are plain strides, and the target wants the library for it.
/// The matrices name the plan's buffers.
std::optional<runtime::cuda::LibraryProduct> as_library_product(const plan::Stage& stage,
                                                                const Target& target);

/// The generated functions that library calls replace.
class LibraryCalls {
 public:
  /// Notes the kernel's function if the library takes it, and says so in the launch's reason.
  void consider(const plan::Kernel& kernel, const Target& target, loop::Launch& launch);
  std::optional<runtime::cuda::LibraryProduct> replacement_of(const loop::Function& function) const;

 private:
  std::unordered_map<std::string, runtime::cuda::LibraryProduct> products_;
};

}  // namespace sessile::gpu
