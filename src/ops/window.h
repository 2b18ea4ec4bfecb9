#pragma once

#include <vector>

#include "ops/value.h"

namespace sessile::ops {

/// How a window slides along one spatial axis of a tensor [batch, channels, spatial axes...].
struct WindowAxis {
  Expr size = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  Expr before;  ///< Padding.
  Expr after;
  /// Whether a last window that overhangs the padding counts, if it starts before that padding.
  bool round_up = false;

  Expr span() const { return (size - 1) * dilation + 1; }
};
using Window = std::vector<WindowAxis>;

/// The view [batch, channels, positions..., taps...], with the scalar `fill` as padding.
Value windows(const Value& input, const Window& window, const Value& fill);

/// Weights are [outputs, inputs / groups, taps...]. The result has the accumulation type.
Value convolve(const Value& input, const Value& weights, const Window& window, int64_t groups);
/// Weights are [inputs, outputs / groups, taps...]. Padding is cropped from the result, which has
/// the accumulation type.
Value convolve_transposed(const Value& input, const Value& weights, const Window& window,
                          int64_t groups);

Value max_pool(const Value& input, const Window& window);
/// For each window, the least of `positions`, which has the input's shape, among its maxima.
Value max_pool_positions(const Value& input, const Window& window, const Value& positions);
Value sum_pool(const Value& input, const Window& window);
Value average_pool(const Value& input, const Window& window, bool count_padding);

}  // namespace sessile::ops
