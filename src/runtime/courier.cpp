#include "runtime/courier.h"

#include "runtime/host/device.h"

namespace sessile::runtime {

Courier::Courier(std::shared_ptr<Device> device, size_t idle_limit)
    : device_(std::move(device)),
      recycler_(std::make_shared<Recycler>(*device_, idle_limit)),
      queue_(device_->make_queue()) {}

Tensor Courier::upload(const Tensor& tensor) {
  Tensor copy{tensor.type, tensor.shape, recycler_->allocate(tensor.bytes())};
  const std::scoped_lock lock(mutex_);
  queue_->upload(copy.data.get(), tensor.data.get(), tensor.bytes());
  return copy;
}

Tensor Courier::download(const Tensor& tensor) {
  Tensor copy{tensor.type, tensor.shape, allocate_on_host(tensor.bytes())};
  const std::scoped_lock lock(mutex_);
  queue_->download(copy.data.get(), tensor.data.get(), tensor.bytes());
  return copy;
}

}  // namespace sessile::runtime
