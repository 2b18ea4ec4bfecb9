#include "frontend/onnx/operators/quantization.h"

#include "frontend/onnx/operators/windows.h"
#include "frontend/onnx/registry.h"
#include "frontend/onnx/storage.h"
#include "ops/contraction.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::onnx {
namespace {

using namespace ops;

bool is_single(const Value& value) { return element_count(value.shape()) == 1; }

/// `per_axis` for the node's attributes, which may also ask for blocks.
Value spread(Call& call, const Value& parameter, const Value& like) {
  const int64_t axis = call.integer("axis", 1);
  const int64_t block = call.integer("block_size", 0);
  if (!parameter || block <= 0 || is_single(parameter)) return per_axis(parameter, like, axis);
  const int normal = normalize_axis(axis, like.rank());
  Shape blocks = like.shape();
  blocks[normal] = ceiling_divide(blocks[normal], block);
  Coordinates coordinates = axis_variables(like.shape());
  coordinates[normal] = coordinates[normal] / block;
  return view(broadcast_to(parameter, blocks), like.shape(), std::move(coordinates));
}

bool is_all_zero(const Value& value) {
  const Tensor* constant = value.constant();
  for (int64_t position = 0; constant != nullptr && position < constant->size(); ++position) {
    if (constant->get(position).as_integer() != 0) return false;
  }
  return constant != nullptr;
}

Operands quantize_linear(Call& call) {
  const Value input = call.input(0);
  const Value scale = spread(call, call.decoded_input(1), input);
  if (!scale) fail("input 1 is missing");
  const Value zero_point = spread(call, call.decoded_input(2), input);
  const ElementType precision =
      call.type("precision", is_float(scale.element()) ? scale.element() : ElementType::float32);
  const Value scaled = cast(input, precision) / broadcast_to(cast(scale, precision), input.shape());
  const bool saturates = call.flag("saturate", true);
  const int64_t code = call.integer("output_dtype", 0);
  const SmallType* small = code != 0 ? small_type(code) : call.operand(2).small;
  if (small == nullptr) {
    return {quantize(
        scaled, zero_point,
        call.type("output_dtype", zero_point ? zero_point.element() : ElementType::uint8))};
  }
  Value steps = small->is_integer() ? round(widen(scaled)) : widen(scaled);
  if (zero_point) steps = steps + cast(zero_point, steps.element());
  if (small->is_integer())
    steps = clamp(steps, small->lowest(), small->lowest() + (1 << small->bits) - 1);
  Operand result = encode(steps, *small, saturates);
  result.small = small;
  return {result};
}

Value dequantize_linear(Call& call) {
  const Value input = call.decoded_input(0);
  const Value given_scale = call.decoded_input(1);
  if (!input || !given_scale) fail("expected an input and a scale");
  const Value scale = spread(call, cast(given_scale, ElementType::float32), input);
  const Value zero_point = spread(call, call.decoded_input(2), input);
  Value steps = input;
  if (call.operand(0).small == nullptr || call.operand(0).small->is_integer()) {
    steps = cast(centre(input, zero_point), ElementType::float32);
  } else if (zero_point) {
    steps = steps - zero_point;
  }
  return cast(steps * broadcast_to(scale, input.shape()),
              call.type("output_dtype", given_scale.element()));
}

Operands dynamic_quantize_linear(Call& call) {
  const Value input = call.input(0);
  const std::vector<int> all = axis_range(0, input.rank());
  const Value lowest = minimum(reduce(Operation::minimum, input, all, false), 0.0);
  const Value range = maximum(reduce(Operation::maximum, input, all, false), 0.0) - lowest;
  const Value scale = select(less(0.0, range), range / 255.0, 1.0);
  const Value zero_point = quantize(-lowest / scale, {}, ElementType::uint8);
  return {quantize(input / scale, zero_point, ElementType::uint8), scale, zero_point};
}

Value integer_convolution(Call& call, const Value& input_zero, const Value& weights,
                          const Value& weights_zero, const Value& bias) {
  const Value input = centre(call.input(0), input_zero ? as_scalar(input_zero) : Value());
  return convolution(call, input, centre(weights, per_axis(weights_zero, weights, 0)), bias);
}

/// The result of a QLinear operator, whose inputs 1, 4 and 6 are scales and 7 a zero point.
Value requantize(Call& call, const Value& sums, int left_axis, int right_axis) {
  const auto scale = [&](int position, int axis) {
    return per_axis(cast(call.input(position), ElementType::float32), sums, axis);
  };
  const Value factor = scale(1, left_axis) * scale(4, right_axis) / scale(6, left_axis);
  const Value zero_point = per_axis(call.input(7), sums, left_axis);
  return quantize(cast(sums, ElementType::float32) * factor, zero_point, zero_point.element());
}

}  // namespace

Value per_axis(const Value& parameter, const Value& like, int64_t axis) {
  if (!parameter) return {};
  if (is_single(parameter)) return as_scalar(parameter);
  if (parameter.rank() > 1) return parameter;
  const int normal = normalize_axis(axis, like.rank());
  like.builder().unify(like.size(normal), parameter.size(0),
                       "the sizes of the axis and of its scales");
  return along_axis(parameter, normal, like.rank());
}

Value centre(const Value& input, const Value& zero_point) {
  if (!is_integer(input.element())) fail("expected integers, found {}", describe(input));
  Value wide = cast(input, ElementType::int32);
  if (!zero_point || is_all_zero(zero_point)) return wide;
  return wide - broadcast_to(cast(zero_point, ElementType::int32), wide.shape());
}

Value quantize(const Value& scaled, const Value& zero_point, ElementType type) {
  if (!is_integer(type)) fail("quantising to {} is not supported", name_of(type));
  Value steps = round(widen(scaled));
  if (zero_point && !is_all_zero(zero_point)) steps = steps + cast(zero_point, steps.element());
  return cast(steps, type);
}

Value integer_product(const Value& left, const Value& left_zero, const Value& right,
                      const Value& right_zero) {
  const Value first = centre(left, per_axis(left_zero, left, -2));
  return matrix_product(first, centre(right, per_axis(right_zero, right, -1)));
}

void add_quantization(Registry& registry) {
  registry.add("ConvInteger", [](Call& call) {
    return integer_convolution(call, call.optional_input(2), call.input(1), call.optional_input(3),
                               {});
  });
  registry.add("DequantizeLinear", dequantize_linear);
  registry.add_general("DynamicQuantizeLinear", dynamic_quantize_linear);
  registry.add("MatMulInteger", [](Call& call) {
    return integer_product(call.input(0), call.optional_input(2), call.input(1),
                           call.optional_input(3));
  });
  registry.add("QLinearConv", [](Call& call) {
    return requantize(call,
                      integer_convolution(call, call.input(2), call.input(3), call.input(5),
                                          call.optional_input(8)),
                      1, 1);
  });
  registry.add("QLinearMatMul", [](Call& call) {
    return requantize(
        call, integer_product(call.input(0), call.input(2), call.input(3), call.input(5)), -2, -1);
  });
  registry.add_general("QuantizeLinear", quantize_linear);
}

}  // namespace sessile::onnx
