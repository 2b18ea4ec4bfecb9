#include "ops/random.h"

#include <numbers>

#include "index/draws.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

namespace sessile::ops {
namespace {

Value word(Builder& builder, uint64_t bits) { return scalar(builder, {ElementType::uint64, bits}); }

Value shifted(const Value& bits, int count) {
  return map(Operation::shift_right, {bits, word(bits.builder(), count)});
}

}  // namespace

Value draw_key(Builder& builder, bool is_seeded) {
  const Expr draw =
      builder.new_symbol(std::string(is_seeded ? kSeededDraw : kUnseededDraw), kDrawRange);
  builder.graph().extent(draw, index_scalar(builder, 0).node());
  // As a node, it is not taken for a size.
  return {builder, index_scalar(builder, draw).node()};
}

// SplitMix64.
Value derive_key(const Value& position, const Value& key) {
  Builder& builder = key.builder();
  Value bits = cast(position, ElementType::uint64) * word(builder, 0x9E3779B97F4A7C15) + key;
  bits = map(Operation::bitwise_xor, {bits, shifted(bits, 30)}) * word(builder, 0xBF58476D1CE4E5B9);
  return map(Operation::bitwise_xor, {bits, shifted(bits, 27)}) * word(builder, 0x94D049BB133111EB);
}

Value derive_key(const Value& position, uint64_t key) {
  return derive_key(position, word(position.builder(), key));
}

Value random_bits(const Shape& shape, const Value& key) {
  return derive_key(index_tensor(key.builder(), shape, flatten(axis_variables(shape), shape)), key);
}

Value random_fractions(const Shape& shape, const Value& key, ElementType type) {
  const Value bits = random_bits(shape, key);
  if (type == ElementType::float64) return (cast(shifted(bits, 12), type) + 0.5) * 0x1p-52;
  return (cast(cast(shifted(bits, 41), ElementType::int32), ElementType::float32) + 0.5) * 0x1p-23;
}

Value normal_from(const Value& first, const Value& second) {
  return square_root(logarithm(first) * -2.0) *
         map(Operation::cosine, {second * (2 * std::numbers::pi)});
}

}  // namespace sessile::ops
