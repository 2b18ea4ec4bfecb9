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

/// What that driver has been asked to do so far.
struct ShimCounts {
  int64_t graph_launches;
  int64_t early_starts;
  int64_t allocations;
  int64_t synchronizations;
  int64_t tensor_core_terms;
};

ShimCounts shim_counts();

}  // namespace sessile::testing
