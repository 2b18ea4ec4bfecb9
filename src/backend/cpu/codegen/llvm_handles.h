#pragma once

#include <llvm-c/Core.h>
#include <llvm-c/Error.h>

#include <memory>
#include <string>
#include <type_traits>

#include "base/error.h"

namespace sessile::cpu {

template <auto kDispose>
struct Disposer {
  void operator()(auto* handle) const { kDispose(handle); }
};

/// Owns a handle of LLVM's C API, which is used because its headers compile quickly.
template <typename Handle, auto kDispose>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Disposer<kDispose>>;

inline std::string take_message(char* message) {
  const Owned<char*, LLVMDisposeMessage> owner(message);
  return message ? message : "";
}

inline void check(LLVMErrorRef error) {
  if (!error) return;
  const Owned<char*, LLVMDisposeErrorMessage> message(LLVMGetErrorMessage(error));
  throw InternalError(fmt::format("LLVM: {}", message.get()));
}

}  // namespace sessile::cpu
