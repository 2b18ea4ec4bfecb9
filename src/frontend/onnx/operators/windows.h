#pragma once

#include "frontend/onnx/call.h"
#include "ops/window.h"

namespace sessile::onnx {

/// The convolution that the node's attributes describe, plus an optional bias for each channel, in
/// the accumulation type.
Value convolution(Call& call, const Value& input, const Value& weights, const Value& bias);

ops::Window pool_window(Call& call, const Value& input);

}  // namespace sessile::onnx
