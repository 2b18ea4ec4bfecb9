#pragma once

#include "ops/value.h"

namespace sessile::ops {

enum class Interpolation : uint8_t { nearest, linear, cubic };

struct Filter {
  Interpolation interpolation = Interpolation::linear;
  double cubic_coefficient = -0.75;
  /// If given, a scalar that says how many times wider than usual it is, which filters out what a
  /// smaller result cannot hold.
  Value stretch;
  /// Whether taps outside the input are dropped, rather than repeating the edge.
  bool drops_outside = false;

  Expr taps() const;
  /// The weight of a tap at this distance from the sampled point.
  Value weight(const Value& distance) const;
};

/// Samples floats along `axis` with a linear or cubic filter, at a list of float positions.
/// Where the optional scalar `is_kept` is true, taps of weight zero pass on no infinity or NaN, as
/// suits an axis that is not resized.
Value interpolate(const Value& input, int axis, const Value& positions, const Filter& filter,
                  const Value& is_kept);

enum class Border : uint8_t { zeros, edge, reflect };

/// Samples [batch, channels, spatial axes...] at the points of [batch, points..., spatial rank],
/// whose coordinates run from -1 to 1, the last spatial axis first.
Value sample_grid(const Value& input, const Value& grid, Interpolation interpolation, Border border,
                  bool align_corners);

}  // namespace sessile::ops
