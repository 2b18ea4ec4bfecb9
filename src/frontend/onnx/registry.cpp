#include "frontend/onnx/registry.h"

#include <set>

namespace sessile::onnx {

const Registry& Registry::standard() {
  static const Registry kStandard = [] {
    Registry registry;
    for (const auto add_family :
         {add_attention, add_control_flow, add_elementwise, add_generators, add_indexing,
          add_movement, add_normalization, add_products, add_quantization, add_recurrent,
          add_reductions, add_resampling, add_sequences, add_windows}) {
      add_family(registry);
    }
    return registry;
  }();
  return kStandard;
}

bool moves_data(std::string_view name) {
  static const std::set<std::string_view> kNames = {
      "CenterCropPad", "Compress", "Concat",          "DepthToSpace", "Expand",
      "Flatten",       "Gather",   "GatherElements",  "GatherND",     "Pad",
      "Reshape",       "Resize",   "ReverseSequence", "Scatter",      "ScatterElements",
      "ScatterND",     "Slice",    "SpaceToDepth",    "Split",        "Squeeze",
      "TensorScatter", "Tile",     "Transpose",       "Unsqueeze",    "Upsample"};
  return kNames.contains(name);
}

void Registry::add(std::string_view name, std::function<Value(Call&)> translation) {
  add_general(name,
              [single = std::move(translation)](Call& call) { return Operands{single(call)}; });
}

void Registry::add_general(std::string_view name, Translation translation) {
  ensure(translations_.emplace(name, std::move(translation)).second, "an operator is added twice");
}

}  // namespace sessile::onnx
