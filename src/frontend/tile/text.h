#pragma once

// The text of a kernel: its tokens, and errors that point into it.

#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace sessile::tile {

inline constexpr size_t kLongestText = 4 << 20;

struct Token {
  enum class Kind : uint8_t { name, number, sign, end };

  Kind kind = Kind::end;
  /// A part of `whole`.
  std::string_view text;
  std::string_view whole;
  int line = 1;
};

/// The last token is the end. Comments start with `#` or `//`, or lie between `/*` and `*/`.
std::vector<Token> tokenize(std::string_view text);

/// An error that already shows its line.
class LocatedError : public Error {
 public:
  LocatedError(const Token& token, std::string_view cause);
};

template <typename... Arguments>
[[noreturn]] void fail_at(const Token& token, fmt::format_string<Arguments...> format,
                          Arguments&&... arguments) {
  throw LocatedError(token, fmt::format(format, std::forward<Arguments>(arguments)...));
}

/// Gives the token's place to errors that have none.
template <typename Action>
auto located(const Token& token, const Action& action) {
  try {
    return action();
  } catch (const LocatedError&) {
    throw;
  } catch (const Error& error) {
    throw LocatedError(token, error.what());
  }
}

}  // namespace sessile::tile
