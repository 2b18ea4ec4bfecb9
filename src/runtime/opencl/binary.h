#pragma once

#include <vector>

#include "base/disk_cache.h"
#include "runtime/opencl/context.h"
#include "runtime/opencl/kernel.h"

namespace sessile::runtime::opencl {

/// Kernels that are built for one device.
struct Binary {
  Context* context = nullptr;
  Owned program;
  bool was_cached = false;
};

/// Builds the kernels as one program, since drivers take long to start on each. Some may be equal.
Binary build(const DeviceDescription& device, std::string_view prelude,
             const std::vector<Kernel>& kernels, const DiskCache& cache);

}  // namespace sessile::runtime::opencl
