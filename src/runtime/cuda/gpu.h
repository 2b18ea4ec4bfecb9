#pragma once

#include <memory>
#include <string>
#include <vector>

#include "runtime/cuda/driver_api.h"
#include "runtime/cuda/kernel.h"
#include "runtime/device.h"

namespace sessile::runtime::cuda {

struct GpuDescription {
  std::string name;
  int architecture = 0;  ///< 90 for compute capability 9.0.
  int processors = 0;
  int64_t shared_bytes = 0;  ///< The most for one block.
  int64_t memory_bytes = 0;
};

std::vector<GpuDescription> describe_gpus(const DriverApi& api);

/// The first GPU, in the primary context that it shares with frameworks, with compiled kernels.
std::shared_ptr<Device> open_gpu(const DriverApi& api, const std::vector<Kernel>& kernels);

}  // namespace sessile::runtime::cuda
