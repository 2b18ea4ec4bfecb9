// ONNX Runtime's own operators for fused layers.

#include <array>
#include <set>

#include "frontend/onnx/registry.h"
#include "ops/contraction.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::onnx {
namespace {

using namespace ops;

/// In float32 at least, with the optional input added.
Value plus_input(Call& call, const Value& input, int position) {
  const Value more = call.optional_input(position);
  return more ? widen(input) + widen(more) : widen(input);
}

Value activation(Call& call, bool is_approximate) {
  return cast(gelu(plus_input(call, call.input(0), 1), is_approximate), call.input(0).element());
}

Operands skip_normalization(Call& call, bool is_simplified) {
  const ElementType type = call.input(0).element();
  const Value total =
      plus_input(call, widen(call.input(0)) + widen(call.input(1)), is_simplified ? 3 : 4);
  const double epsilon = call.real("epsilon", 1e-12F);
  const Value scale = widen(call.input(2));
  const Standardized standard = (is_simplified ? normalize_root_mean_square : standardize)(
      total, {total.rank() - 1}, epsilon);
  const Value scaled = standard.value * scale;
  return {cast(is_simplified ? scaled : plus_input(call, scaled, 3), type), standard.mean,
          standard.inverse_deviation, cast(total, type)};
}

Operands embedding_normalization(Call& call) {
  call.ignore({"mask_index_type"});
  const Value words = call.input(0);
  if (words.rank() != 2) fail("expected tokens of rank 2, found {}", describe(words));
  const ElementType type = call.input(2).element();
  const Value positions =
      call.optional_input(8) ? call.input(8) : positions_along(call.builder(), words.size(1));
  Value total = widen(gather(call.input(2), words, 0)) + widen(gather(call.input(3), positions, 0));
  if (const Value segments = call.optional_input(1))
    total = total + widen(gather(call.input(4), segments, 0));
  const Value unit = standardize(total, {2}, call.real("epsilon", 1e-12F)).value;
  const Value mask = call.optional_input(7) ? conform(call.input(7), words.shape(), "the mask")
                                            : broadcast_to(scalar_like(words, 0), words.shape());
  return {cast(plus_input(call, unit * widen(call.input(5)), 6), type),
          sum(cast(equal(mask, 1.0), ElementType::int32), {1}, false), cast(total, type)};
}

/// The operator that the attribute "activation" names, with these attributes.
Value activate(Call& call, const Value& input, const Attributes& attributes) {
  static const std::set<std::string_view> kActivations = {
      "Elu",     "HardSigmoid", "HardSwish", "LeakyRelu", "Relu",           "Selu",
      "Sigmoid", "Softplus",    "Softsign",  "Tanh",      "ThresholdedRelu"};
  const std::string_view name = call.text("activation", "");
  if (name.empty()) return input;
  if (!kActivations.contains(name)) fail("the activation {} is not supported", name);
  return call.apply(name, {input}, attributes)[0].tensor;
}

Value fused_convolution(Call& call) {
  Value result = call.apply("Conv", {call.input(0), call.input(1), call.operand(2)})[0].tensor;
  if (const Value residual = call.optional_input(3)) result = result + residual;
  if (!call.has("activation_params")) return activate(call, result, {});
  const Tensor numbers = call.float_list("activation_params");
  const auto number = [&](int position) {
    if (position >= numbers.size()) return 0.0;
    return numbers.get(position).as_double();
  };
  if (call.text("activation") == "Clip") return clamp(result, number(0), number(1));
  std::array<Attribute, 2> values;
  for (int position = 0; position < std::ssize(values); ++position) {
    values[position].kind = Attribute::Kind::real;
    values[position].real = static_cast<float>(number(position));
  }
  return activate(call, result, {{"alpha", &values.front()}, {"beta", &values.back()}});
}

Value fused_gemm(Call& call) {
  constexpr std::string_view kPrefix = "activation_";
  Attributes attributes;
  for (const auto& [name, attribute] : call.attributes()) {
    if (name.starts_with(kPrefix)) attributes[name.substr(kPrefix.size())] = attribute;
  }
  const Operands inputs = {call.input(0), call.input(1), call.operand(2)};
  return activate(call, call.apply("Gemm", inputs)[0].tensor, attributes);
}

Value fused_product(Call& call) {
  const auto operand = [&](int position, char letter) {
    Value input = call.input(position);
    const bool moves_rows = call.flag(fmt::format("transBatch{}", letter));
    const bool is_transposed = call.flag(fmt::format("trans{}", letter));
    if (input.rank() < 2) return input;
    if (moves_rows) input = move_axis(input, 0, -2);
    return is_transposed ? move_axis(input, -1, -2) : input;
  };
  const Value left = operand(0, 'A');
  expect_float(left);
  return cast(matrix_product(left, operand(1, 'B')) * call.real("alpha", 1), left.element());
}

}  // namespace

void add_onnxruntime_layers(Registry& registry) {
  registry.add("com.microsoft.BiasGelu", [](Call& call) { return activation(call, false); });
  registry.add_general("com.microsoft.EmbedLayerNormalization", embedding_normalization);
  registry.add("com.microsoft.FastGelu", [](Call& call) { return activation(call, true); });
  registry.add("com.microsoft.FusedConv", fused_convolution);
  registry.add("com.microsoft.FusedGemm", fused_gemm);
  registry.add("com.microsoft.FusedMatMul", fused_product);
  registry.add("com.microsoft.Gelu", [](Call& call) { return activation(call, false); });
  registry.add("com.microsoft.QuickGelu", [](Call& call) {
    const Value input = widen(call.input(0));
    return cast(input * sigmoid(input * call.real("alpha", 1.702F)), call.input(0).element());
  });
  registry.add_general("com.microsoft.SkipLayerNormalization",
                       [](Call& call) { return skip_normalization(call, false); });
  registry.add_general("com.microsoft.SkipSimplifiedLayerNormalization",
                       [](Call& call) { return skip_normalization(call, true); });
}

}  // namespace sessile::onnx
