#pragma once

#include <functional>
#include <vector>

#include "runtime/cuda/blas.h"
#include "runtime/cuda/driver_api.h"
#include "runtime/cuda/kernel.h"

namespace sessile::testing {

/// Builds the kernels' CUDA source into one library for the host, which replaces their code.
/// Misaligned accesses and overflows in it stop the process.
void compile_for_shim(const std::vector<runtime::cuda::Kernel*>& kernels);

/// A driver whose GPU is the host, and runs such kernels. It has 1 GiB for each allocation.
const runtime::cuda::DriverApi& shim_driver();

/// A cuBLASLt for that driver.
const runtime::cuda::BlasApi& shim_blas();

/// Does a library's work on one of that driver's streams, or adds it to the stream's capture.
void enqueue_on_shim(runtime::cuda::Handle stream, std::function<void()> work);

/// How many graphs that driver has launched, and how many pairs of their kernels could overlap.
int shim_graph_launches();
int shim_overlapping_edges();

}  // namespace sessile::testing
