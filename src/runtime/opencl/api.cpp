#include "runtime/opencl/api.h"

#include <dlfcn.h>

#include "base/error.h"
#include "runtime/forks.h"

namespace sessile::runtime::opencl {
namespace {

constexpr int kAllocationFailure = -4;
constexpr int kOutOfResources = -5;
constexpr int kOutOfHostMemory = -6;

template <typename Visitor>
void visit_functions(Api& api, const Visitor& visit) {
  visit(api.get_platforms, "clGetPlatformIDs");
  visit(api.get_platform_info, "clGetPlatformInfo");
  visit(api.get_devices, "clGetDeviceIDs");
  visit(api.get_device_info, "clGetDeviceInfo");
  visit(api.create_context, "clCreateContext");
  visit(api.create_buffer, "clCreateBuffer");
  visit(api.release_buffer, "clReleaseMemObject");
  visit(api.create_from_source, "clCreateProgramWithSource");
  visit(api.create_from_binary, "clCreateProgramWithBinary");
  visit(api.build_program, "clBuildProgram");
  visit(api.get_build_info, "clGetProgramBuildInfo");
  visit(api.get_program_info, "clGetProgramInfo");
  visit(api.release_program, "clReleaseProgram");
  visit(api.create_kernel, "clCreateKernel");
  visit(api.get_group_info, "clGetKernelWorkGroupInfo");
  visit(api.set_argument, "clSetKernelArg");
  visit(api.release_kernel, "clReleaseKernel");
  visit(api.create_queue, "clCreateCommandQueue");
  visit(api.write, "clEnqueueWriteBuffer");
  visit(api.read, "clEnqueueReadBuffer");
  visit(api.copy, "clEnqueueCopyBuffer");
  visit(api.launch, "clEnqueueNDRangeKernel");
  visit(api.finish, "clFinish");
  visit(api.release_queue, "clReleaseCommandQueue");
}

Api load() {
  void* library = dlopen("libOpenCL.so.1", RTLD_NOW);
  if (library == nullptr) fail("opencl: no OpenCL loader is installed ({})", dlerror());
  Api api{};
  visit_functions(api, [&]<typename Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function == nullptr) fail("opencl: the installed loader lacks {}", name);
  });
  return api;
}

}  // namespace

const Api& api() {
  static const Api kApi = load();
  static const int kBirth = fork_count();
  if (fork_count() == kBirth) return kApi;
  // A fork copies none of the driver's threads, so calls would hang. Nothing is released either.
  static const Api kInherited = [] {
    Api refusing{};
    visit_functions(refusing, []<typename Result, typename... Arguments>(
                                  Result (*&function)(Arguments...), std::string_view name) {
      function = [](Arguments...) -> Result {
        fail("opencl: a process cannot use it after being forked from one that has");
      };
      if (name.starts_with("clRelease") || name == "clFinish")
        function = [](Arguments...) { return Result(); };
    });
    return refusing;
  }();
  return kInherited;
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
