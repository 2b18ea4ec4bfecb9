#pragma once

#include <string>
#include <vector>

#include "runtime/opencl/api.h"

namespace sessile::runtime::opencl {

struct DeviceDescription {
  Handle handle = nullptr;
  std::string name;
  std::string platform;
  /// Of the device and its driver, which together decide whether a binary is still valid.
  std::string version;
  bool is_gpu = false;
  int processors = 0;
  int64_t memory_bytes = 0;
  int64_t largest_buffer_bytes = 0;
  /// These two are the most for one work-group.
  int64_t local_bytes = 0;
  int64_t most_threads = 0;
  bool has_float64 = false;
  /// Whether it can round float32 division and square roots correctly.
  bool has_exact_division = false;
};

/// Those of all platforms, in the loader's order. Raises `Error` if there is no loader.
const std::vector<DeviceDescription>& installed_devices();

/// "opencl:N" is the device at position N. "opencl" is the first GPU, or else the first device.
const DeviceDescription& choose_device(const std::vector<DeviceDescription>& devices,
                                       std::string_view target);

}  // namespace sessile::runtime::opencl
