#pragma once

#include <functional>
#include <map>
#include <string_view>

#include "frontend/onnx/call.h"
#include "frontend/onnx/importer.h"

namespace sessile::onnx {

/// The translation of each standard operator, by name.
class Registry {
 public:
  using Translation = std::function<Operands(Call&)>;

  static const Registry& standard();

  void add(std::string_view name, std::function<Value(Call&)> translation);
  /// For several outputs, or sequences. Outputs that the node leaves out may be empty.
  void add_general(std::string_view name, Translation translation);
  const std::map<std::string_view, Translation>& translations() const { return translations_; }
  const Families& families() const { return families_; }

 private:
  std::map<std::string_view, Translation> translations_;
  Families families_;
};

/// Whether the operator only rearranges elements. Resize does so in its nearest mode.
bool moves_data(std::string_view name);

/// Whether it works on the bits of any type alike.
bool ignores_values(std::string_view name);
/// The operator's type, after its domain if it has one.
std::string registered_name(const NodeMessage& node);

// One for each file in operators/.
void add_attention(Registry& registry);
void add_casts(Registry& registry);
void add_control_flow(Registry& registry);
void add_detection(Registry& registry);
void add_elementwise(Registry& registry);
void add_generators(Registry& registry);
void add_indexing(Registry& registry);
void add_machine_learning(Registry& registry);
void add_movement(Registry& registry);
void add_normalization(Registry& registry);
void add_onnxruntime_attention(Registry& registry);
void add_onnxruntime_layers(Registry& registry);
void add_onnxruntime_quantization(Registry& registry);
void add_optimizers(Registry& registry);
void add_packed_blocks(Registry& registry);
void add_packing(Registry& registry);
void add_products(Registry& registry);
void add_quantization(Registry& registry);
void add_random(Registry& registry);
void add_recurrent(Registry& registry);
void add_reductions(Registry& registry);
void add_regions(Registry& registry);
void add_resampling(Registry& registry);
void add_sequences(Registry& registry);
void add_spectra(Registry& registry);
void add_stateful_layers(Registry& registry);
void add_suppression(Registry& registry);
void add_windows(Registry& registry);
void add_word_counts(Registry& registry);

}  // namespace sessile::onnx
