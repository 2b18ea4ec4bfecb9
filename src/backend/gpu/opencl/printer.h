#pragma once

#include "backend/gpu/target.h"
#include "loop/function.h"
#include "runtime/opencl/kernel.h"

namespace sessile::gpu {

/// The kernel in OpenCL C 1.2. Kernels have equal names if they have equal source. Raises `Error`
/// if it needs float64 and the target has none.
runtime::opencl::Kernel print_opencl(const loop::Function& function, const Target& target);

}  // namespace sessile::gpu
