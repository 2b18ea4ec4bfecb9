// The CUDA shim under the names of the driver and of NVRTC, so that Python can be tested on it.

#include <dlfcn.h>

#include <cstdlib>
#include <string>

#include "backend/gpu/cuda_shim.h"

namespace {

using Function = void (*)();
using sessile::runtime::cuda::Kernel;
using sessile::testing::shim_driver;

int create_program(Kernel** program, const char* source) {
  *program = new Kernel{.code = source};
  const std::string& code = (*program)->code;
  const size_t begin = code.find(") ", code.find("__launch_bounds__")) + 2;
  (*program)->name = code.substr(begin, code.find('(', begin) - begin);
  return 0;
}

int get_driver_version(int* number) {
  const char* given = std::getenv("SESSILE_SHIM_DRIVER_VERSION");  // NOLINT(concurrency-mt-unsafe)
  *number = given != nullptr ? std::stoi(given) : 13000;
  return 0;
}

/// That in the name of this copy of the library.
int get_compiler_version(int* major, int* minor) {
  Dl_info own;
  dladdr(reinterpret_cast<void*>(&get_compiler_version), &own);
  const std::string path = own.dli_fname;
  *major = std::stoi(path.substr(path.rfind('.') + 1));
  *minor = 1;
  return 0;
}

}  // namespace

// The loader asks for each function's address when it is looked up.
#define EXPORT(symbol, ...)                                                                  \
  extern "C" Function find_##symbol() { return reinterpret_cast<Function>(+(__VA_ARGS__)); } \
  extern "C" __attribute__((visibility("default"), ifunc("find_" #symbol))) void symbol();

// NOLINTBEGIN(readability-identifier-naming)
EXPORT(cuInit, [] { return 0; })
EXPORT(cuDriverGetVersion, get_driver_version)
EXPORT(cuGetErrorString, shim_driver().describe)
EXPORT(cuDeviceGetCount, shim_driver().count_devices)
EXPORT(cuDeviceGet, shim_driver().get_device)
EXPORT(cuDeviceGetName, shim_driver().get_name)
EXPORT(cuDeviceGetAttribute, shim_driver().get_attribute)
EXPORT(cuDeviceTotalMem_v2, shim_driver().get_memory)
EXPORT(cuDevicePrimaryCtxRetain, shim_driver().retain_context)
EXPORT(cuCtxPushCurrent_v2, shim_driver().push_context)
EXPORT(cuCtxPopCurrent_v2, shim_driver().pop_context)
EXPORT(cuModuleLoadData, shim_driver().load_module)
EXPORT(cuModuleUnload, shim_driver().unload_module)
EXPORT(cuModuleGetFunction, shim_driver().get_function)
EXPORT(cuFuncSetAttribute, shim_driver().set_function_attribute)
EXPORT(cuMemAlloc_v2, shim_driver().allocate)
EXPORT(cuMemFree_v2, shim_driver().free)
EXPORT(cuMemAllocHost_v2, shim_driver().allocate_mapped)
EXPORT(cuMemFreeHost, shim_driver().free_mapped)
EXPORT(cuMemcpyHtoDAsync_v2, shim_driver().upload)
EXPORT(cuMemcpyDtoHAsync_v2, shim_driver().download)
EXPORT(cuMemcpyDtoDAsync_v2, shim_driver().copy)
EXPORT(cuMemcpy2DAsync_v2, shim_driver().copy_rows)
EXPORT(cuStreamCreate, shim_driver().create_stream)
EXPORT(cuStreamDestroy_v2, shim_driver().destroy_stream)
EXPORT(cuStreamSynchronize, shim_driver().synchronize_stream)
EXPORT(cuCtxSynchronize, shim_driver().synchronize_context)
EXPORT(cuEventCreate, shim_driver().create_event)
EXPORT(cuEventDestroy_v2, shim_driver().destroy_event)
EXPORT(cuEventRecord, shim_driver().record_event)
EXPORT(cuEventQuery, shim_driver().query_event)
EXPORT(cuStreamWaitEvent, shim_driver().await_event)
EXPORT(cuTensorMapEncodeTiled, shim_driver().encode_map)
EXPORT(cuLaunchKernelEx, shim_driver().launch)
EXPORT(cuGraphDestroy, shim_driver().destroy_graph)
EXPORT(cuThreadExchangeStreamCaptureMode, shim_driver().exchange_capture_mode)
EXPORT(cuStreamIsCapturing, shim_driver().is_capturing)
EXPORT(cuStreamBeginCapture_v2, shim_driver().begin_capture)
EXPORT(cuStreamEndCapture, shim_driver().end_capture)
EXPORT(cuGraphInstantiateWithFlags, shim_driver().instantiate_graph)
EXPORT(cuGraphExecDestroy, shim_driver().destroy_executable)
EXPORT(cuGraphLaunch, shim_driver().launch_graph)

EXPORT(nvrtcVersion, get_compiler_version)
EXPORT(nvrtcGetErrorString, [] { return "the shim refuses"; })
EXPORT(nvrtcCreateProgram, create_program)
EXPORT(nvrtcDestroyProgram, [](Kernel** program) { return delete *program, 0; })
EXPORT(nvrtcCompileProgram,
       [](Kernel* program) { return sessile::testing::compile_for_shim({program}), 0; })
EXPORT(nvrtcGetProgramLogSize, [] { return 0; })
EXPORT(nvrtcGetProgramLog, [] { return 0; })
EXPORT(nvrtcGetCUBINSize,
       [](Kernel* program, size_t* size) { return *size = program->code.size(), 0; })
EXPORT(nvrtcGetCUBIN, [](Kernel* program, char* cubin) {
  return program->code.copy(cubin, program->code.size()), 0;
})
// NOLINTEND(readability-identifier-naming)
