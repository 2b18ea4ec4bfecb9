#pragma once

#include <string_view>
#include <vector>

#include "ops/value.h"

namespace sessile::ops {

// Products are computed and returned in their accumulation type: float32 for narrow floats, and
// int32 for narrow integers. The caller adds any bias, and then casts.

Value to_accumulator(const Value& input);
/// Multiplies two views of one shape, and sums over their last `count` axes.
Value contract(const Value& left, const Value& right, int count);
/// NumPy's `matmul`.
Value matrix_product(const Value& left, const Value& right);
/// The same product, with the permission that `graph::Reduce::may_round` describes.
Value allowing_rounding(const Value& product);
/// NumPy's `einsum`. Operands are contracted in pairs, from the left.
Value einsum(std::string_view equation, const std::vector<Value>& operands);

}  // namespace sessile::ops
