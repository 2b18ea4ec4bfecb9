#pragma once

#include <vector>

#include "runtime/cuda/nvrtc.h"

namespace sessile::gpu {

/// What printed kernels include. "sessile.cuh" is plain C++, and takes all that is particular to
/// the hardware from "sessile_ptx.cuh". Neither needs the CUDA toolkit's headers.
const std::vector<runtime::cuda::Header>& cuda_headers();

}  // namespace sessile::gpu
