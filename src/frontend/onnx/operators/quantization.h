#pragma once

#include "frontend/onnx/call.h"

// Scales and zero points are for the whole tensor, or for each position of an axis. Zero points
// may be absent.

namespace sessile::onnx {

/// The parameter, made to broadcast with `like`.
Value per_axis(const Value& parameter, const Value& like, int64_t axis);
/// The distance from a zero point that broadcasts, as int32.
Value centre(const Value& input, const Value& zero_point);
/// Rounds a value that has been divided by its scale. The cast saturates.
Value quantize(const Value& scaled, const Value& zero_point, ElementType type);
/// The int32 product of the distances. Zero points go with the left's rows and the right's columns.
Value integer_product(const Value& left, const Value& left_zero, const Value& right,
                      const Value& right_zero);

}  // namespace sessile::onnx
