#pragma once

#include "index/expr.h"

// A graph is pure, so its random numbers are a hash of a symbol. An extent defines that symbol as
// zero, and the runtime gives it a new value each time instead.
namespace sessile {

/// No size has this range.
inline constexpr Interval kDrawRange = {-1, int64_t{1} << 61};
/// This one counts from zero, so that a seed repeats the whole series.
inline constexpr std::string_view kSeededDraw = "seeded draw";
inline constexpr std::string_view kUnseededDraw = "unseeded draw";

inline bool is_draw(const AtomNode& symbol) {
  return symbol.interval.lower == kDrawRange.lower && symbol.interval.upper == kDrawRange.upper &&
         (symbol.name == kSeededDraw || symbol.name == kUnseededDraw);
}

}  // namespace sessile
