#include "runtime/cuda/gpu.h"

#include <array>

#include "runtime/cuda/queue.h"

namespace sessile::runtime::cuda {
namespace {

// The driver's numbers.
constexpr int kProcessorCount = 16;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr int kLargestSharedMemory = 97;
constexpr int kFunctionSharedMemory = 8;

class Gpu : public Device {
 public:
  Gpu(const DriverApi& api, const std::vector<Kernel>& kernels) : context_(Context::primary(api)) {
    context_.run([&] {
      for (const Kernel& kernel : kernels) functions_->push_back(load(kernel));
    });
  }

  bool is_host() const final { return false; }
  const void* memory_space() const final { return context_.api; }
  Memory allocate(int64_t bytes) final { return context_.allocate(bytes); }
  std::unique_ptr<Queue> make_queue() final { return cuda::make_queue(context_, functions_); }

 private:
  Function load(const Kernel& kernel) const {
    const DriverApi& api = *context_.api;
    Handle module = nullptr;
    api.check(api.load_module(&module, kernel.code.data()), "load a kernel");
    Function function{kernel, context_.own(module, api.unload_module)};
    std::string().swap(function.code);
    api.check(api.get_function(&function.handle, module, kernel.name.c_str()), "find a kernel");
    api.check(api.set_function_attribute(function.handle, kFunctionSharedMemory,
                                         static_cast<int>(kernel.shared_bytes)),
              "reserve shared memory");
    return function;
  }

  Context context_;
  std::shared_ptr<std::vector<Function>> functions_ = std::make_shared<std::vector<Function>>();
};

}  // namespace

std::vector<GpuDescription> describe_gpus(const DriverApi& api) {
  constexpr const char* kAction = "describe a GPU";
  int count = 0;
  api.check(api.count_devices(&count), "count the GPUs");
  std::vector<GpuDescription> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int device = 0;
    api.check(api.get_device(&device, ordinal), kAction);
    const auto attribute = [&](int number) {
      int value = 0;
      api.check(api.get_attribute(&value, number, device), kAction);
      return value;
    };
    std::array<char, 256> name{};
    api.check(api.get_name(name.data(), name.size() - 1, device), kAction);
    size_t memory = 0;
    api.check(api.get_memory(&memory, device), kAction);
    gpus.push_back({name.data(), 10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor),
                    attribute(kProcessorCount), attribute(kLargestSharedMemory),
                    static_cast<int64_t>(memory)});
  }
  return gpus;
}

std::shared_ptr<Device> open_gpu(const DriverApi& api, const std::vector<Kernel>& kernels) {
  return std::make_shared<Gpu>(api, kernels);
}

}  // namespace sessile::runtime::cuda
