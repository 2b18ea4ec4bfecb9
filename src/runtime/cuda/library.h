#pragma once

#include <dlfcn.h>

#include "base/error.h"

namespace sessile::runtime::cuda {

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
