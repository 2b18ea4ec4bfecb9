#include "runtime/cuda/nvrtc.h"

#include <memory>

#include "runtime/cuda/library.h"

namespace sessile::runtime::cuda {
namespace {

constexpr int kInvalidOption = 5;

void* open_library() {
  const int newest = newest_usable_toolkit();
  if (void* library = open_toolkit_library("libnvrtc", newest)) return library;
  const char* package = newest > kOldestToolkit ? "nvidia-cuda-nvrtc" : "nvidia-cuda-nvrtc-cu12";
  void* too_new = open_toolkit_library("libnvrtc", kNewestToolkit);
  if (too_new == nullptr) {
    fail(
        "cuda: the compiler NVRTC (libnvrtc.so.{}) was not found; install the CUDA toolkit or the "
        "Python package {}",
        newest, package);
  }
  int (*const get_version)(int*, int*) = Symbol{too_new, "nvrtcVersion"};
  Version found;
  get_version(&found.major, &found.minor);
  const Version driver = driver_version().value();
  fail(
      "cuda: the NVIDIA driver supports CUDA {}.{}, and cannot load the code of NVRTC {}.{}; "
      "update the driver, or install the Python package {}",
      driver.major, driver.minor, found.major, found.minor, package);
}

struct Nvrtc {
  void* library = open_library();
  int (*version)(int*, int*) = Symbol{library, "nvrtcVersion"};
  const char* (*describe)(int) = Symbol{library, "nvrtcGetErrorString"};
  int (*create)(void**, const char*, const char*, int, const char* const*,
                const char* const*) = Symbol{library, "nvrtcCreateProgram"};
  int (*destroy)(void**) = Symbol{library, "nvrtcDestroyProgram"};
  int (*compile)(void*, int, const char* const*) = Symbol{library, "nvrtcCompileProgram"};
  int (*log_size)(void*, size_t*) = Symbol{library, "nvrtcGetProgramLogSize"};
  int (*log)(void*, char*) = Symbol{library, "nvrtcGetProgramLog"};
  int (*cubin_size)(void*, size_t*) = Symbol{library, "nvrtcGetCUBINSize"};
  int (*cubin)(void*, char*) = Symbol{library, "nvrtcGetCUBIN"};

  void check(int status) const {
    if (status != 0) fail("cuda: NVRTC failed: {}", describe(status));
  }

  std::string read(void* program, int (*size_of)(void*, size_t*), int (*get)(void*, char*)) const {
    size_t size = 0;
    check(size_of(program, &size));
    std::string bytes(size, '\0');
    check(get(program, bytes.data()));
    return bytes;
  }
};

const Nvrtc& nvrtc() {
  static const Nvrtc kLibrary;
  return kLibrary;
}

}  // namespace

std::string nvrtc_version() {
  int major = 0;
  int minor = 0;
  nvrtc().check(nvrtc().version(&major, &minor));
  return fmt::format("{}.{}", major, minor);
}

Compiled compile(const std::string& source, const std::vector<Header>& headers, int architecture) {
  const Nvrtc& library = nvrtc();
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const Header& header : headers) {
    names.push_back(header.name.c_str());
    texts.push_back(header.text.c_str());
  }
  void* program = nullptr;
  library.check(library.create(&program, source.c_str(), "kernel.cu",
                               static_cast<int>(headers.size()), texts.data(), names.data()));
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, library.destroy);

  const std::string target =
      fmt::format("--gpu-architecture=sm_{}{}", architecture, architecture == 90 ? "a" : "");
  const std::vector<const char*> options{target.c_str(), "--std=c++17", "--disable-warnings",
                                         "--ptxas-options=-v"};
  const int status = library.compile(program, static_cast<int>(options.size()), options.data());
  if (status == kInvalidOption)
    fail("cuda: NVRTC {} cannot compile for sm_{}; install a newer one", nvrtc_version(),
         architecture);
  std::string log = library.read(program, library.log_size, library.log).c_str();
  if (status != 0) fail("cuda: NVRTC failed: {}\n{}", library.describe(status), log);
  return {library.read(program, library.cubin_size, library.cubin), std::move(log)};
}

}  // namespace sessile::runtime::cuda
