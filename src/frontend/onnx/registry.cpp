#include "frontend/onnx/registry.h"

#include <set>

namespace sessile::onnx {

const Registry& Registry::standard() {
  static const Registry kStandard = [] {
    Registry registry;
    const std::initializer_list<std::pair<std::string_view, void (*)(Registry&)>> families = {
        {"Elementwise", add_elementwise},
        {"Casts", add_casts},
        {"Constants, shapes and coordinates", add_generators},
        {"Random numbers", add_random},
        {"Movement", add_movement},
        {"Indexing", add_indexing},
        {"Reductions and losses", add_reductions},
        {"Normalisation", add_normalization},
        {"Products", add_products},
        {"Convolutions and pools", add_windows},
        {"Resampling", add_resampling},
        {"Detection", add_detection},
        {"Suppression", add_suppression},
        {"Regions", add_regions},
        {"Spectra", add_spectra},
        {"Attention", add_attention},
        {"Quantisation", add_quantization},
        {"Packed codes", add_packing},
        {"Recurrent layers", add_recurrent},
        {"Stateful and expert layers", add_stateful_layers},
        {"Optimisers", add_optimizers},
        {"Classical machine learning", add_machine_learning},
        {"Word counts", add_word_counts},
        {"GGUF blocks", add_packed_blocks},
        {"Control flow", add_control_flow},
        {"Sequences and optional values", add_sequences},
        {"ONNX Runtime's attention", add_onnxruntime_attention},
        {"ONNX Runtime's quantised layers", add_onnxruntime_quantization},
        {"ONNX Runtime's other layers", add_onnxruntime_layers}};
    for (const auto& [title, add_family] : families) {
      registry.families_.push_back({std::string(title), {}});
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

bool ignores_values(std::string_view name) {
  const bool may_compute =
      name.starts_with("Scatter") || name == "Resize" || name == "Upsample" || name == "Pad";
  return (moves_data(name) && !may_compute) || name == "Shape" || name == "Size";
}

std::string registered_name(const NodeMessage& node) {
  return fmt::format("{}{}{}", node.domain, node.domain.empty() ? "" : ".", node.type);
}

void Registry::add(std::string_view name, std::function<Value(Call&)> translation) {
  add_general(name,
              [single = std::move(translation)](Call& call) { return Operands{single(call)}; });
}

void Registry::add_general(std::string_view name, Translation translation) {
  ensure(translations_.emplace(name, std::move(translation)).second, "an operator is added twice");
  families_.back().second.emplace_back(name);
}

}  // namespace sessile::onnx
