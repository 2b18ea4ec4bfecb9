#pragma once

#include <functional>
#include <map>
#include <string_view>

#include "frontend/onnx/call.h"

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

 private:
  std::map<std::string_view, Translation> translations_;
};

/// Whether the operator only rearranges elements. Resize does so in its nearest mode.
bool moves_data(std::string_view name);

// One for each file in operators/.
void add_attention(Registry& registry);
void add_control_flow(Registry& registry);
void add_elementwise(Registry& registry);
void add_generators(Registry& registry);
void add_indexing(Registry& registry);
void add_movement(Registry& registry);
void add_normalization(Registry& registry);
void add_products(Registry& registry);
void add_quantization(Registry& registry);
void add_recurrent(Registry& registry);
void add_reductions(Registry& registry);
void add_resampling(Registry& registry);
void add_sequences(Registry& registry);
void add_windows(Registry& registry);

}  // namespace sessile::onnx
