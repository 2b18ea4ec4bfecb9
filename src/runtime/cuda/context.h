#pragma once

#include <algorithm>
#include <memory>

#include "base/error.h"
#include "runtime/cuda/driver_api.h"
#include "runtime/device.h"

namespace sessile::runtime::cuda {

/// A driver object, which is destroyed with its last owner.
using Owned = std::shared_ptr<void>;

/// The primary context is never released, so that memory may outlive any model.
struct Context {
  /// That of the first GPU.
  static Context primary(const DriverApi& api) {
    Context context{&api};
    int device = 0;
    api.check(api.get_device(&device, 0), "find a GPU");
    api.check(api.retain_context(&context.handle, device), "open the GPU");
    return context;
  }

  static constexpr int kOutOfMemory = 2;
  static constexpr int kRelaxedCapture = 2;

  const DriverApi* api = nullptr;
  Handle handle = nullptr;

  /// Makes the context the thread's for a while. A caller may be recording a graph meanwhile, which
  /// would otherwise forbid loading a model.
  class Scope {
   public:
    explicit Scope(const Context& context)
        : api_(*context.api), status_(api_.push_context(context.handle)) {
      if (status_ == 0) api_.exchange_capture_mode(&mode_);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      if (status_ != 0) return;
      api_.exchange_capture_mode(&mode_);
      Handle popped = nullptr;
      api_.pop_context(&popped);
    }

    int status() const { return status_; }

   private:
    const DriverApi& api_;
    int status_;
    int mode_ = kRelaxedCapture;
  };

  template <typename Body>
  auto run(const Body& body) const {
    const Scope scope(*this);
    api->check(scope.status(), "use the GPU's context");
    return body();
  }

  /// Failures have nowhere to go from a destructor, and happen when the process is exiting.
  template <typename Object>
  std::shared_ptr<Object> own(Object* object, int (*destroy)(Object*)) const {
    return {object, [self = *this, destroy](Object* dead) {
              if (const Scope scope(self); scope.status() == 0) destroy(dead);
            }};
  }

  Memory allocate(int64_t bytes) const {
    return run([&] {
      std::byte* address = nullptr;
      const int status = api->allocate(&address, std::max<int64_t>(bytes, 1));
      if (status == kOutOfMemory)
        fail("cuda: the GPU has too little free memory for {} more bytes", bytes);
      api->check(status, "allocate GPU memory");
      // Freeing waits for queued work.
      return own(address, api->free);
    });
  }

  /// Host memory that kernels reach at the same address.
  Memory allocate_mapped(int64_t bytes) const {
    return run([&] {
      std::byte* address = nullptr;
      api->check(api->allocate_mapped(&address, bytes), "allocate mapped memory");
      return own(address, api->free_mapped);
    });
  }

  Owned create_stream(unsigned flags) const {
    return run([&] {
      Handle stream = nullptr;
      api->check(api->create_stream(&stream, flags), "create a stream");
      return own(stream, api->destroy_stream);
    });
  }
};

}  // namespace sessile::runtime::cuda
