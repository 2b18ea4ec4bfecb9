#pragma once

#include "index/expr.h"

// A graph is pure, but for extents, which always run and keep their order. One that defines such a
// symbol reads a list of bytes, and the runtime hands that to a listener.
namespace sessile {

/// No size has this range. Nothing reads the symbol.
inline constexpr Interval kMessageRange = {-2, 0};
inline constexpr std::string_view kMessage = "message";

inline bool is_message(const Expr& size) {
  const AtomNode* symbol = size.atom();
  return symbol != nullptr && symbol->kind == AtomKind::symbol && symbol->name == kMessage &&
         symbol->interval.lower == kMessageRange.lower;
}

}  // namespace sessile
