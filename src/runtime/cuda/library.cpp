#include "runtime/cuda/library.h"

#include <algorithm>
#include <string>

namespace sessile::runtime::cuda {

std::optional<Version> driver_version() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) return std::nullopt;
  int (*const get_version)(int*) = Symbol{library, "cuDriverGetVersion"};
  int number = 0;
  if (get_version(&number) != 0) return std::nullopt;
  return Version{number / 1000, number % 1000 / 10};
}

int newest_usable_toolkit() {
  return std::min(driver_version().value_or(Version{kNewestToolkit}).major, kNewestToolkit);
}

void* open_toolkit_library(std::string_view name, int newest) {
  for (const int only_if_loaded : {RTLD_NOLOAD, 0}) {
    for (int major = newest; major >= kOldestToolkit; --major) {
      for (const char* folder : {"", "/usr/local/cuda/lib64/"}) {
        const std::string path = fmt::format("{}{}.so.{}", folder, name, major);
        if (void* library = dlopen(path.c_str(), RTLD_NOW | only_if_loaded)) return library;
      }
    }
  }
  return nullptr;
}

}  // namespace sessile::runtime::cuda
