#include "backend/cpu/codegen/narrow_floats.h"

namespace sessile::cpu {
namespace {

constexpr int kInfinity = 0x7f800000;
constexpr int kExtraFractionBits = 13;
/// The difference between the exponent biases, in the place of a float32's exponent.
constexpr int kExtraBias = (127 - 15) << 23;

Number from_float16(Number bits) {
  const Number magnitude = bits & 0x7fff;
  const Number moved = magnitude << kExtraFractionBits;
  const Number subnormal = (magnitude.cast(ElementType::float32) * 0x1p-24).bits();
  return (moved + kExtraBias)
             .unless(magnitude < 0x400, subnormal)
             .unless(magnitude > 0x7bff, moved | kInfinity) |
         (bits & 0x8000) << 16;
}

/// Drops the low bits, with ties to even.
Number round_off(Number bits, int count) {
  return (bits + ((1 << (count - 1)) - 1) + (bits >> count & 1)) >> count;
}

Number to_float16(Number value) {
  const Number magnitude = value.absolute();
  // Floats from one half to one are spaced as subnormal float16 are, so the addition rounds.
  const Number subnormal = (magnitude + 0.5).bits() - magnitude.like(0.5).bits();
  return round_off(magnitude.bits() - kExtraBias, kExtraFractionBits)
             .unless(magnitude < 0x1p-14, subnormal)
             .unless(magnitude > 65536, 0x7c00)
             .unless(value.is_nan(), 0x7e00) |
         (value.bits() >> 16 & 0x8000);
}

Number to_bfloat16(Number value) {
  return round_off(value.bits(), 16).unless(value.is_nan(), value.bits() >> 16 | 0x40);
}

}  // namespace

Number widen(Number value, const InstructionSet& instructions) {
  const ElementType element = value.type().element;
  if (!is_narrow_float(element)) return value;
  if (element == ElementType::float16 && instructions.has_float16_casts) {
    return value.cast(ElementType::float32);
  }
  const Number bits = value.bit_cast(ElementType::uint16).cast(ElementType::int32);
  return (element == ElementType::float16 ? from_float16(bits) : bits << 16)
      .bit_cast(ElementType::float32);
}

Number narrow(Number value, ElementType element, const InstructionSet& instructions) {
  if (element == ElementType::float16 && instructions.has_float16_casts) return value.cast(element);
  const Number bits = element == ElementType::float16 ? to_float16(value) : to_bfloat16(value);
  return bits.cast(ElementType::uint16).bit_cast(element);
}

}  // namespace sessile::cpu
