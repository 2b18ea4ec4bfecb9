#pragma once

#include "runtime/device.h"
#include "runtime/forks.h"
#include "runtime/opencl/devices.h"

namespace sessile::runtime::opencl {

/// A device's context and memory, which all models share. It lasts as long as the process.
///
/// OpenCL 1.2 has memory objects and no addresses, so it makes addresses up: the high bits number
/// a memory object, and the low bits are an offset into it.
class Context {
 public:
  struct Place {
    Handle buffer = nullptr;
    uint64_t offset = 0;
  };

  static Context& of(const DeviceDescription& device);

  const DeviceDescription& device() const { return device_; }
  Handle handle() const { return handle_; }
  Memory allocate(int64_t bytes);
  /// A null address has a null buffer.
  Place locate(const std::byte* address) const;

 private:
  explicit Context(const DeviceDescription& device);

  DeviceDescription device_;
  Handle handle_;
  mutable ForkSafeMutex mutex_;
  std::vector<Handle> buffers_{nullptr};
  std::vector<size_t> unused_numbers_;
  int64_t allocated_bytes_ = 0;
};

}  // namespace sessile::runtime::opencl
