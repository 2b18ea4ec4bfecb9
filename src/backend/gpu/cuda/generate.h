#pragma once

#include <vector>

#include "base/disk_cache.h"
#include "runtime/cuda/kernel.h"

namespace sessile::gpu {

/// Replaces each kernel's source by its cubin, and gives how many of those the cache held.
int generate_cubins(std::vector<runtime::cuda::Kernel>& kernels, int architecture,
                    const DiskCache& cache, int threads);

}  // namespace sessile::gpu
