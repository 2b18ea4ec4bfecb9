#pragma once

#include <mutex>

#include "base/tensor.h"
#include "runtime/recycler.h"

namespace sessile::runtime {

/// Carries tensors to and from a device, for callers who keep them there between runs and whose
/// runs wait. Any number of threads may use it.
class Courier {
 public:
  /// It keeps so many idle blocks, so that the inputs of later runs get the same addresses.
  Courier(std::shared_ptr<Device> device, size_t idle_limit);

  const void* memory_space() const { return device_->memory_space(); }
  Tensor upload(const Tensor& tensor);
  Tensor download(const Tensor& tensor);

 private:
  std::shared_ptr<Device> device_;
  std::shared_ptr<Recycler> recycler_;
  std::mutex mutex_;
  std::unique_ptr<Queue> queue_;
};

}  // namespace sessile::runtime
