#pragma once

#include <vector>

#include "ops/value.h"

namespace sessile::ops {

// Each of these does a primitive's work on small known values, or gives nothing.

/// The operands broadcast to the result's shape.
Value fold_map(Operation operation, const graph::TensorType& result,
               const std::vector<Value>& operands);
Value fold_view(const Shape& shape, const IndexMap& map, const std::vector<Value>& inputs);
Value fold_reduce(Operation operation, const Value& input, int count);
/// The integer part of a small float value. Exporters compute sizes such as ceil(n / 7) in floats.
Value fold_truncation(const Value& input, ElementType type);

}  // namespace sessile::ops
