#include "runtime/opencl/api.h"

#include <dlfcn.h>

#include "base/error.h"

namespace sessile::runtime::opencl {
namespace {

constexpr int kAllocationFailure = -4;
constexpr int kOutOfResources = -5;
constexpr int kOutOfHostMemory = -6;

Api load() {
  void* library = dlopen("libOpenCL.so.1", RTLD_NOW);
  if (library == nullptr) fail("opencl: no OpenCL loader is installed ({})", dlerror());
  const auto find = [&]<typename Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function == nullptr) fail("opencl: the installed loader lacks {}", name);
  };
  Api api{};
  find(api.get_platforms, "clGetPlatformIDs");
  find(api.get_platform_info, "clGetPlatformInfo");
  find(api.get_devices, "clGetDeviceIDs");
  find(api.get_device_info, "clGetDeviceInfo");
  find(api.create_context, "clCreateContext");
  find(api.create_buffer, "clCreateBuffer");
  find(api.release_buffer, "clReleaseMemObject");
  find(api.create_from_source, "clCreateProgramWithSource");
  find(api.create_from_binary, "clCreateProgramWithBinary");
  find(api.build_program, "clBuildProgram");
  find(api.get_build_info, "clGetProgramBuildInfo");
  find(api.get_program_info, "clGetProgramInfo");
  find(api.release_program, "clReleaseProgram");
  find(api.create_kernel, "clCreateKernel");
  find(api.get_group_info, "clGetKernelWorkGroupInfo");
  find(api.set_argument, "clSetKernelArg");
  find(api.release_kernel, "clReleaseKernel");
  find(api.create_queue, "clCreateCommandQueue");
  find(api.write, "clEnqueueWriteBuffer");
  find(api.read, "clEnqueueReadBuffer");
  find(api.copy, "clEnqueueCopyBuffer");
  find(api.launch, "clEnqueueNDRangeKernel");
  find(api.finish, "clFinish");
  find(api.release_queue, "clReleaseCommandQueue");
  return api;
}

}  // namespace

const Api& api() {
  static const Api kApi = load();
  return kApi;
}

void check(int status, const char* action) {
  if (status == 0) return;
  // Drivers may find memory for a buffer only when it is first used, so any call can say this.
  const char* cause = status == kAllocationFailure ? "the device has too little free memory"
                      : status == kOutOfResources
                          ? "the device has too little free memory, or too few other resources"
                      : status == kOutOfHostMemory ? "the host has too little free memory"
                                                   : "the driver refuses";
  fail("opencl: cannot {}: {} (status {})", action, cause, status);
}

}  // namespace sessile::runtime::opencl
