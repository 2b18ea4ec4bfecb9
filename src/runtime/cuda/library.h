#pragma once

#include <dlfcn.h>

#include <optional>
#include <string_view>

#include "base/error.h"

namespace sessile::runtime::cuda {

struct Version {
  int major = 0;
  int minor = 0;
};

/// The newest CUDA whose code the installed driver loads, if there is a driver. It starts no GPU.
std::optional<Version> driver_version();

/// A library of the toolkit, such as "libnvrtc", in this major version or an older one. It is the
/// newest that the process has already loaded, or else the newest that is installed, or null.
void* open_toolkit_library(std::string_view name, int newest);
/// What `newest` should be: a driver cannot load the code of a later major version.
int newest_usable_toolkit();

inline constexpr int kOldestToolkit = 12;
inline constexpr int kNewestToolkit = 13;

/// Finds a function in a library that stays loaded. It converts to any function pointer.
struct Symbol {
  void* library;
  const char* name;

  template <typename Function>
  operator Function*() const {  // NOLINT(google-explicit-constructor)
    void* address = dlsym(library, name);
    if (address == nullptr) fail("cuda: the installed CUDA is too old: it lacks {}", name);
    return reinterpret_cast<Function*>(address);
  }
};

}  // namespace sessile::runtime::cuda
