#pragma once

#include <fmt/core.h>

#include <stdexcept>
#include <utility>

namespace sessile {

/// A fault of the user's: a file, a model, an input, an option or a missing device.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A broken invariant, which is always a bug in Sessile.
class InternalError : public std::logic_error {
 public:
  using std::logic_error::logic_error;
};

template <typename... Arguments>
[[noreturn]] void fail(fmt::format_string<Arguments...> format, Arguments&&... arguments) {
  throw Error(fmt::format(format, std::forward<Arguments>(arguments)...));
}

inline void ensure(bool invariant, const char* description) {
  if (!invariant) throw InternalError(description);
}

}  // namespace sessile
