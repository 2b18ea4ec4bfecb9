#include "runtime/cuda/driver_api.h"

#include "runtime/cuda/library.h"

namespace sessile::runtime::cuda {
namespace {

constexpr int kNoDevice = 100;

DriverApi load_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) fail("cuda: no NVIDIA driver is installed (libcuda.so.1 was not found)");
  if (const auto version = driver_version(); version && version->major < kOldestToolkit) {
    fail("cuda: the NVIDIA driver supports CUDA {}.{}, and Sessile needs {} or newer",
         version->major, version->minor, kOldestToolkit);
  }
  const DriverApi api{
      .describe = Symbol{library, "cuGetErrorString"},
      .count_devices = Symbol{library, "cuDeviceGetCount"},
      .get_device = Symbol{library, "cuDeviceGet"},
      .get_name = Symbol{library, "cuDeviceGetName"},
      .get_attribute = Symbol{library, "cuDeviceGetAttribute"},
      .get_memory = Symbol{library, "cuDeviceTotalMem_v2"},
      .retain_context = Symbol{library, "cuDevicePrimaryCtxRetain"},
      .push_context = Symbol{library, "cuCtxPushCurrent_v2"},
      .pop_context = Symbol{library, "cuCtxPopCurrent_v2"},
      .load_module = Symbol{library, "cuModuleLoadData"},
      .unload_module = Symbol{library, "cuModuleUnload"},
      .get_function = Symbol{library, "cuModuleGetFunction"},
      .set_function_attribute = Symbol{library, "cuFuncSetAttribute"},
      .allocate = Symbol{library, "cuMemAlloc_v2"},
      .free = Symbol{library, "cuMemFree_v2"},
      .allocate_mapped = Symbol{library, "cuMemAllocHost_v2"},
      .free_mapped = Symbol{library, "cuMemFreeHost"},
      .upload = Symbol{library, "cuMemcpyHtoDAsync_v2"},
      .download = Symbol{library, "cuMemcpyDtoHAsync_v2"},
      .copy = Symbol{library, "cuMemcpyDtoDAsync_v2"},
      .copy_rows = Symbol{library, "cuMemcpy2DAsync_v2"},
      .create_stream = Symbol{library, "cuStreamCreate"},
      .destroy_stream = Symbol{library, "cuStreamDestroy_v2"},
      .synchronize_stream = Symbol{library, "cuStreamSynchronize"},
      .synchronize_context = Symbol{library, "cuCtxSynchronize"},
      .create_event = Symbol{library, "cuEventCreate"},
      .destroy_event = Symbol{library, "cuEventDestroy_v2"},
      .record_event = Symbol{library, "cuEventRecord"},
      .query_event = Symbol{library, "cuEventQuery"},
      .await_event = Symbol{library, "cuStreamWaitEvent"},
      .encode_map = Symbol{library, "cuTensorMapEncodeTiled"},
      .launch = Symbol{library, "cuLaunchKernelEx"},
      .destroy_graph = Symbol{library, "cuGraphDestroy"},
      .exchange_capture_mode = Symbol{library, "cuThreadExchangeStreamCaptureMode"},
      .is_capturing = Symbol{library, "cuStreamIsCapturing"},
      .begin_capture = Symbol{library, "cuStreamBeginCapture_v2"},
      .end_capture = Symbol{library, "cuStreamEndCapture"},
      .instantiate_graph = Symbol{library, "cuGraphInstantiateWithFlags"},
      .destroy_executable = Symbol{library, "cuGraphExecDestroy"},
      .launch_graph = Symbol{library, "cuGraphLaunch"},
      .can_overlap = dlsym(library, "cuGraphAddDependencies_v2") != nullptr,
  };
  int (*const initialise)(unsigned) = Symbol{library, "cuInit"};
  const int status = initialise(0);
  if (status == kNoDevice) fail("cuda: the NVIDIA driver finds no GPU");
  api.check(status, "start the NVIDIA driver");
  return api;
}

}  // namespace

void DriverApi::check(int status, const char* action) const {
  if (status == 0) return;
  const char* text = nullptr;
  if (describe(status, &text) != 0) text = "unknown error";
  fail("cuda: cannot {}: {} (status {})", action, text, status);
}

const DriverApi& installed_driver() {
  static const DriverApi kDriver = load_driver();
  return kDriver;
}

}  // namespace sessile::runtime::cuda
