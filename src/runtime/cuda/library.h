#pragma once

#include <dlfcn.h>

#include <initializer_list>

#include "base/error.h"

namespace sessile::runtime::cuda {

/// The first that the process has already loaded, or else the first that is installed, or null.
inline void* open_any(std::initializer_list<const char*> names) {
  for (const int only_if_loaded : {RTLD_NOLOAD, 0}) {
    for (const char* name : names) {
      if (void* library = dlopen(name, RTLD_NOW | only_if_loaded)) return library;
    }
  }
  return nullptr;
}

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
