#pragma once

#include <vector>

#include "runtime/cuda/driver_api.h"
#include "runtime/cuda/kernel.h"

namespace sessile::testing {

/// Builds the kernels' CUDA source into one library for the host, which replaces their code.
/// Misaligned accesses and overflows in it stop the process.
void compile_for_shim(const std::vector<runtime::cuda::Kernel*>& kernels);

/// A driver whose GPU is the host, and runs such kernels. It has 1 GiB for each allocation.
const runtime::cuda::DriverApi& shim_driver();

/// How many graphs that driver has launched.
int shim_graph_launches();

}  // namespace sessile::testing
