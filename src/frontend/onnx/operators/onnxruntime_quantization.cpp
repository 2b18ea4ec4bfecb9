// What ONNX Runtime's quantisers write. Most are a standard operator on dequantised inputs.

#include "frontend/onnx/operators/quantization.h"
#include "frontend/onnx/operators/windows.h"
#include "frontend/onnx/registry.h"
#include "ops/contraction.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::onnx {
namespace {

using namespace ops;

/// The inputs at these positions hold the steps, and their scale and zero point for the last axis.
Value dequantized(Call& call, int steps, int scale, int zero_point) {
  const Value input = call.input(steps);
  const Value factor = per_axis(call.input(scale), input, -1);
  expect_float(factor);
  const Value distance = centre(input, per_axis(call.optional_input(zero_point), input, -1));
  return cast(cast(distance, ElementType::float32) * widen(factor), factor.element());
}

Value dequantized(Call& call, int first) { return dequantized(call, first, first + 1, first + 2); }

/// The scale is the input at `first`, and the zero point follows it.
Value requantized(Call& call, const Value& real, int first, ElementType type) {
  const Value zero_point = call.optional_input(first + 1);
  return quantize(real / as_scalar(call.input(first)), zero_point ? as_scalar(zero_point) : Value(),
                  zero_point ? zero_point.element() : type);
}

/// Unlike AveragePool, it counts what overhangs the padding along with the padding.
Value average_pool(Call& call, const Value& input) {
  const Window window = pool_window(call, input);
  if (!call.flag("count_include_pad")) return ops::average_pool(input, window, false);
  Expr taps = 1;
  for (const WindowAxis& axis : window) taps = taps * axis.size;
  return sum_pool(input, window) / cast(index_scalar(call.builder(), taps), input.element());
}

/// The node's inputs are `count` quantised tensors from `first` on, then the result's parameters.
Value between_quantizers(Call& call, std::string_view type, int count, int first = 0) {
  const bool is_channels_last = type.ends_with("Pool") && call.flag("channels_last");
  Operands inputs;
  for (int position = 0; position < first; ++position) inputs.emplace_back(call.input(position));
  for (int operand = 0; operand < count; ++operand) {
    const Value input = dequantized(call, first + 3 * operand);
    inputs.emplace_back(is_channels_last ? move_axis(input, -1, 1) : input);
  }
  const Value result = type == "AveragePool" ? average_pool(call, inputs[0].tensor)
                                             : call.apply(type, inputs)[0].tensor;
  return requantized(call, is_channels_last ? move_axis(result, 1, -1) : result, first + 3 * count,
                     call.input(first).element());
}

Value quantized_concatenation(Call& call) {
  Operands inputs = {dequantized(call, 2)};
  for (int first = 5; first < call.input_count(); first += 3)
    inputs.emplace_back(dequantized(call, first));
  return requantized(call, call.apply("Concat", inputs)[0].tensor, 0, call.input(2).element());
}

Value quantized_softmax(Call& call) {
  const Value input = dequantized(call, 0);
  const int axis = call.axis(input.rank(), -1);
  const int end = call.integer("opset") < 13 ? input.rank() : axis + 1;
  return requantized(call, softmax(input, axis_range(axis, end)), 3, call.input(0).element());
}

Value plus_bias(Call& call, const Value& input, int position) {
  const Value bias = call.optional_input(position);
  return bias ? input + widen(bias) : input;
}

/// Integer sums as floats. Both scales broadcast to them, so that a list is for the columns.
Value rescaled(const Value& sums, const Value& left_scale, const Value& right_scale) {
  const auto factor = [](const Value& scale) {
    return widen(element_count(scale.shape()) == 1 ? as_scalar(scale) : scale);
  };
  return cast(sums, ElementType::float32) *
         broadcast_to(factor(left_scale) * factor(right_scale), sums.shape());
}

Value quantized_gemm(Call& call) {
  const auto operand = [&](int position, std::string_view transposed) {
    return call.flag(transposed) ? move_axis(call.input(position), -1, -2) : call.input(position);
  };
  const Value sums = integer_product(operand(0, "transA"), call.optional_input(2),
                                     operand(3, "transB"), call.optional_input(5));
  const Value real =
      rescaled(plus_bias(call, sums, 6), call.input(1) * call.real("alpha", 1), call.input(4));
  return call.optional_input(7) ? requantized(call, real, 7, call.input(0).element()) : real;
}

Value integer_product_to_float(Call& call) {
  const Value sums =
      integer_product(call.input(0), call.optional_input(4), call.input(1), call.optional_input(5));
  return cast(plus_bias(call, rescaled(sums, call.input(2), call.input(3)), 6),
              call.input(2).element());
}

Value dynamic_product(Call& call) {
  const Operands left = call.apply("DynamicQuantizeLinear", {call.input(0)});
  const Value sums =
      integer_product(left[0].tensor, left[2].tensor, call.input(1), call.optional_input(3));
  return plus_bias(call, rescaled(sums, left[1].tensor, call.input(2)), 4);
}

/// Only the weights are quantised: how the activations are is left to the implementation.
Operands dynamic_recurrence(Call& call) {
  Operands inputs;
  for (int position = 0; position < 8; ++position) inputs.push_back(call.operand(position));
  for (const int position : {1, 2}) {
    // From [directions, depth, gates], with parameters for each direction and maybe each gate.
    const Value steps = move_axis(call.input(position), 1, 2);
    const auto parameter = [&](int offset) {
      const Value given = call.input(6 + 2 * position + offset);
      return unsqueeze(given, axis_range(given.rank(), 3));
    };
    inputs[position] = cast(centre(steps, parameter(1)), ElementType::float32) * parameter(0);
  }
  return call.apply("LSTM", inputs);
}

Operands quantized_attention(Call& call) {
  return call.apply("com.microsoft.Attention",
                    {dequantized(call, 0, 3, 6), dequantized(call, 1, 4, 7), call.operand(2),
                     call.operand(5), call.operand(8)});
}

Operands quantized_embedding(Call& call) {
  Operands inputs = {call.operand(0), call.operand(1)};
  for (int table = 2; table < 7; ++table) {
    inputs.emplace_back(call.optional_input(table) ? dequantized(call, table, table + 6, table + 11)
                                                   : Value());
  }
  inputs.push_back(call.operand(7));
  return call.apply("com.microsoft.EmbedLayerNormalization", inputs);
}

int64_t field_bits(Call& call) {
  const int64_t bits = call.integer("bits", 4);
  if (bits != 2 && bits != 4 && bits != 8) fail("{} bits are not supported", bits);
  return bits;
}

/// The first `count` fields of so many bits along the last axis, from the lowest bits on.
Value fields_of(const Value& bytes, int64_t bits, const Expr& count) {
  const Shape rows = part(bytes.shape(), 0, bytes.rank() - 1);
  const Value shifts =
      cast(positions_along(bytes.builder(), 8 / bits) * static_cast<double>(bits), bytes.element());
  const Value fields = map(Operation::shift_right, {unsqueeze(bytes, {bytes.rank()}), shifts}) &
                       scalar_like(bytes, (1 << bits) - 1);
  bytes.builder().require(bytes.size(-1) * (8 / bits) - count,
                          "too few bytes hold the packed values");
  return slice(reshape(fields, join(rows, {bytes.size(-1) * (8 / bits)})), bytes.rank() - 1, 0,
               count);
}

Value packed_product(Call& call) {
  constexpr int64_t kInt8Accuracy = 4;
  const Value input = call.input(0);
  const int64_t depth = call.integer("K");
  const int64_t columns = call.integer("N");
  const int64_t bits = field_bits(call);
  const int64_t block = call.integer("block_size");
  if (std::min({depth, columns, block}) < 1 ||
      std::max({depth, columns, block}) > kLargestTensorElements)
    fail("expected positive sizes K, N and block_size");
  if (call.flag("weight_prepacked")) fail("weights that were packed for a GPU are not supported");
  const int64_t blocks = (depth + block - 1) / block;
  const auto by_column = [&](const Value& value) {
    return reshape(value, {columns, element_count(value.shape()) / columns});
  };
  const auto by_element = [&](const Value& by_block) {
    const Value all = conform(cast(by_block, widen(input).element()), {columns, blocks},
                              "the values for each block");
    if (const Value groups = call.optional_input(4)) return gather(all, groups, 1);
    const Coordinates at = axis_variables({columns, depth});
    return view(all, {columns, depth}, {at[0], at[1] / block});
  };
  Value steps = cast(fields_of(by_column(call.input(1)), bits, depth), widen(input).element());
  if (const Value zero = call.optional_input(3)) {
    steps = steps - by_element(is_float(zero.element()) ? by_column(zero)
                                                        : fields_of(by_column(zero), bits, blocks));
  } else {
    steps = steps - (1 << (bits - 1));
  }
  const Value weights = cast(steps * by_element(by_column(call.input(2))), input.element());
  Value product = matrix_product(input, move_axis(weights, 0, 1));
  if (call.integer("accuracy_level", 0) == kInt8Accuracy) product = allowing_rounding(product);
  return cast(plus_bias(call, product, 5), input.element());
}

/// Gathers before it dequantises, so that a table of embeddings stays small.
Value packed_gather(Call& call) {
  const Value table = call.decoded_input(0);
  if (!table) fail("input 0 is missing");
  const Value indices = to_positions(call.input(1));
  const int axis = normalize_axis(call.integer("gather_axis", 0), table.rank());
  const int blocked = normalize_axis(call.integer("quantize_axis", 1), table.rank());
  const int64_t bits = field_bits(call);
  const int64_t block = call.integer("block_size", 128);
  const bool is_packed = call.operand(0).small == nullptr;
  if (block < 1 || block > kLargestTensorElements) fail("block_size {} is not supported", block);
  if (axis == blocked || (is_packed && blocked != table.rank() - 1))
    fail("blocks along axis {} are not supported", blocked);
  const Value rows = index_scalar(call.builder(), table.size(axis));
  const Value exists = less(indices, rows) & ~less(indices, -rows);
  const auto gathered = [&](const Value& value) {
    if (value.rank() != table.rank())
      fail("expected a tensor of rank {}, found {}", table.rank(), describe(value));
    return gather(value, select(exists, indices, 0.0), axis);
  };
  const Value scales = gathered(call.input(2));
  Value steps = gathered(table);
  if (is_packed) steps = fields_of(steps, bits, steps.size(-1) * (8 / bits));
  const Shape shape = steps.shape();
  const int along = blocked < axis ? blocked : blocked + indices.rank() - 1;
  Shape blocks = shape;
  blocks[along] = ceiling_divide(shape[along], block);
  const auto by_element = [&](const Value& by_block) {
    Coordinates at = axis_variables(shape);
    at[along] = at[along] / block;
    return view(broadcast_to(cast(by_block, ElementType::float32), blocks), shape, std::move(at));
  };
  steps = cast(steps, ElementType::float32);
  if (const Value zero = call.decoded_input(3)) {
    steps = steps -
            by_element(is_packed ? fields_of(gathered(zero), bits, blocks.back()) : gathered(zero));
  } else if (is_packed) {
    steps = steps - (1 << (bits - 1));
  }
  const Value is_kept = unsqueeze(exists, axis_range(indices.rank(), steps.rank() - axis));
  return cast(select(is_kept, steps * by_element(scales), 0.0), scales.element());
}

}  // namespace

void add_onnxruntime_quantization(Registry& registry) {
  const auto add_between = [&](std::string_view name, int count, int first = 0) {
    const std::string_view type = name.substr(std::string_view("com.microsoft.QLinear").size());
    registry.add(name, [=](Call& call) { return between_quantizers(call, type, count, first); });
  };
  for (const std::string_view name :
       {"com.microsoft.DequantizeLinear", "com.microsoft.QuantizeLinear"}) {
    registry.add_general(name, [](Call& call) {
      return call.apply(call.node().type, {call.operand(0), call.operand(1), call.operand(2)});
    });
  }
  registry.add_general("com.microsoft.DynamicQuantizeLSTM", dynamic_recurrence);
  registry.add("com.microsoft.DynamicQuantizeMatMul", dynamic_product);
  registry.add("com.microsoft.GatherBlockQuantized", packed_gather);
  registry.add("com.microsoft.MatMulIntegerToFloat", integer_product_to_float);
  registry.add("com.microsoft.MatMulNBits", packed_product);
  registry.add_general("com.microsoft.QAttention", quantized_attention);
  registry.add_general("com.microsoft.QEmbedLayerNormalization", quantized_embedding);
  registry.add("com.microsoft.QGemm", quantized_gemm);
  add_between("com.microsoft.QLinearAdd", 2);
  add_between("com.microsoft.QLinearAveragePool", 1);
  registry.add("com.microsoft.QLinearConcat", quantized_concatenation);
  add_between("com.microsoft.QLinearGlobalAveragePool", 1);
  add_between("com.microsoft.QLinearLeakyRelu", 1);
  add_between("com.microsoft.QLinearMul", 2);
  add_between("com.microsoft.QLinearSigmoid", 1);
  registry.add("com.microsoft.QLinearSoftmax", quantized_softmax);
  add_between("com.microsoft.QLinearWhere", 2, 1);
}

}  // namespace sessile::onnx
