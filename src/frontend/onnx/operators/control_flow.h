#pragma once

#include "frontend/onnx/call.h"

namespace sessile::onnx {

/// The result of the graph in this attribute, which takes one tensor and keeps its shape.
Value apply_graph(Call& call, std::string_view name, const Value& input);

/// One or more tensors of one shape, along a new first axis.
Value stacked(std::vector<Value> elements);

}  // namespace sessile::onnx
