// DequantizePacked, for GGUF's formats with 32 elements in a block.

#include <map>

#include "frontend/onnx/registry.h"
#include "ops/bits.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"

namespace sessile::onnx {
namespace {

using namespace ops;
using enum ElementType;

constexpr int64_t kBlock = 32;

/// A block starts with its scale, and ends with its codes. Those of five bits have their top bits
/// in the four bytes before the rest.
struct Format {
  int64_t bytes = 0;
  int bits = 4;
  /// Without one, a float16 after the scale is added.
  std::optional<int> zero;
  std::vector<int64_t> codebook;
  bool is_scaled_by_power = false;
};

const Format& format_named(std::string_view name) {
  static const std::map<std::string_view, Format> kFormats = {
      {"gguf:q4_0", {18, 4, 8}},
      {"gguf:q4_1", {20, 4}},
      {"gguf:q5_0", {22, 5, 16}},
      {"gguf:q5_1", {24, 5}},
      {"gguf:q8_0", {34, 8, 0}},
      {"gguf:q8_1", {36, 8, 0}},
      {"gguf:iq4_nl",
       {18, 4, 0, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}}},
      {"gguf:mxfp4", {17, 4, 0, {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12}, true}}};
  const auto found = kFormats.find(name);
  if (found == kFormats.end()) fail("the format \"{}\" is not supported", name);
  return found->second;
}

Value codes_of(const Value& blocks, const Format& format) {
  if (format.bits == 8) return bit_cast(slice(blocks, 1, format.bytes - kBlock, kBlock), int8);
  const Shape shape = {blocks.size(0), kBlock};
  const Coordinates at = axis_variables(shape);
  const auto field = [&](const Expr& byte, const Expr& shift, int mask) {
    Builder& builder = blocks.builder();
    const Value shifts = cast(Value(builder, builder.graph().index(shape, shift)), uint8);
    return map(Operation::shift_right, {view(blocks, shape, {at[0], byte}), shifts}) &
           scalar_like(blocks, mask);
  };
  const Value low = field(format.bytes - 16 + at[1] % 16, at[1] / 16 * 4, 15);
  return format.bits == 4 ? low : low + field(format.bytes - 20 + at[1] / 8, at[1] % 8, 1) * 16.0;
}

/// Half of the power of two that the byte stands for. The lowest two are subnormal.
Value halved_power(const Value& bytes) {
  const Value exponent = cast(bytes, uint32);
  return bit_cast(select(less(exponent, 2.0), (exponent + 1.0) * double{1 << 21},
                         (exponent - 1.0) * double{1 << 23}),
                  float32);
}

Value dequantize_packed(Call& call) {
  const Format& format = format_named(call.text("format"));
  const std::vector<int64_t> sizes = call.integers("shape");
  const Shape shape(sizes.begin(), sizes.end());
  check_limits(shape);
  if (sizes.empty() || sizes.back() % kBlock != 0)
    fail("expected a shape that ends in a multiple of {}, found {}", kBlock, to_string(shape));
  if (call.input(0).element() != uint8) fail("expected uint8, found {}", describe(call.input(0)));
  const Expr count = element_count(shape) / kBlock;
  const Value blocks =
      reshape(conform(call.input(0), {count * format.bytes}, "the blocks"), {count, format.bytes});
  const auto half_at = [&](int byte) {
    return unsqueeze(widen(reinterpret(slice(blocks, 1, byte, 2), float16)), {1});
  };
  Value codes = codes_of(blocks, format);
  if (!format.codebook.empty()) {
    Tensor table = Tensor::zeros(int8, {std::ssize(format.codebook)});
    for (int64_t code = 0; code < table.size(); ++code)
      table.set(code, Literal::from_integer(int8, format.codebook[code]));
    codes = gather(Value(call.builder(), table), cast(codes, int64), 0);
  }
  const Value scale = format.is_scaled_by_power ? halved_power(slice(blocks, 1, 0, 1)) : half_at(0);
  const Value steps = cast(codes, float32);
  const Value values = format.zero ? (steps - *format.zero) * scale : steps * scale + half_at(2);
  return cast(reshape(values, shape), call.type("output_dtype", float32));
}

}  // namespace

void add_packed_blocks(Registry& registry) { registry.add("DequantizePacked", dequantize_packed); }

}  // namespace sessile::onnx
