#pragma once

#include <string>

#include "loop/function.h"
#include "runtime/cuda/kernel.h"

namespace sessile::gpu {

/// The kernel with its CUDA C++ as its `code`. Kernels have equal names if they have equal code.
runtime::cuda::Kernel print_cuda(const loop::Function& function);

}  // namespace sessile::gpu
