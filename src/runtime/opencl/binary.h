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

Owned instantiate(const Binary& binary, const Kernel& kernel);
/// The largest work-group that the built kernel may have, which can be below the device's limit.
int64_t most_threads(const Binary& binary, const Kernel& kernel);

}  // namespace sessile::runtime::opencl
