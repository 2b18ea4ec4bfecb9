#include "ops/small_types.h"

#include <cmath>
#include <limits>

#include "ops/bits.h"
#include "ops/elementwise.h"

namespace sessile::ops {
namespace {

using Kind = SmallType::Kind;

constexpr int kFractionBits = 23;
constexpr int kBias = 127;

Value shifted(Operation direction, const Value& input, int amount) {
  return map(direction, {input, scalar_like(input, amount)});
}

Value low_bits(const Value& input, int count) {
  return input & scalar_like(input, (1 << count) - 1);
}

/// Without the sign.
int largest_code(const SmallType& type) {
  const int all = (1 << (type.bits - 1)) - 1;
  if (type.kind == Kind::standard) return all - (1 << type.fraction_bits);
  return type.kind == Kind::without_infinity ? all - 1 : all;
}

Value decode_power(const Value& code) {
  // The least is not a normal float32.
  const Value bits =
      maximum(shifted(Operation::shift_left, code, kFractionBits), 1 << (kFractionBits - 1));
  return select(less(code, 255.0), bit_cast(bits, ElementType::float32),
                std::numeric_limits<double>::quiet_NaN());
}

/// In arithmetic, so that a product can decode its weights in registers. Each step gives zero for
/// the code of zero, so an accelerator may pad codes in the place of values.
Value decode_float(const Value& code, const SmallType& type) {
  constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
  const int sign = 1 << (type.bits - 1);
  const Value rest = low_bits(code, type.bits - 1);
  const Value is_normal = less((1 << type.fraction_bits) - 1, rest);
  const Value normal =
      bit_cast(shifted(Operation::shift_left, rest, kFractionBits - type.fraction_bits) +
                   select(is_normal, scalar_like(rest, (kBias - type.bias) << kFractionBits), 0.0),
               ElementType::float32);
  Value size =
      select(is_normal, normal,
             cast(rest, ElementType::float32) * std::ldexp(1, 1 - type.bias - type.fraction_bits));
  const auto unless = [&](const Value& condition, double value) {
    size = select(condition, scalar_like(size, value), size);
  };
  if (largest_code(type) < sign - 1) unless(less(largest_code(type), rest), kNan);
  if (type.kind == Kind::standard)
    unless(equal(rest, scalar_like(rest, largest_code(type) + 1)), INFINITY);
  if (type.kind == Kind::without_negative_zero) unless(equal(code, scalar_like(code, sign)), kNan);
  const Value top = shifted(Operation::shift_left, code & scalar_like(code, sign), 32 - type.bits);
  return bit_cast(bit_cast(size, ElementType::int32) | top, ElementType::float32);
}

Value encode_power(const Value& size, bool saturates, SmallType::Rounding rounding) {
  using enum SmallType::Rounding;
  constexpr double kHalf = 1 << (kFractionBits - 1);
  const Value bits = bit_cast(minimum(size, std::numeric_limits<float>::max()), ElementType::int32);
  // The least power is the float32 whose fraction is a half, and the next is the first normal one.
  const Value normal = shifted(
      Operation::shift_right,
      bits + (rounding == up ? 2 * kHalf - 1 : (rounding == nearest ? kHalf : 0)), kFractionBits);
  const double last_below =
      rounding == up ? kHalf : (rounding == nearest ? 1.5 * kHalf - 1 : 2 * kHalf - 1);
  const Value code = select(less(last_below, bits), normal, 0.0);
  const Value is_number =
      saturates ? equal(size, size)
                : equal(size, size) & ~less(bits, kHalf) & ~less(std::ldexp(1, kBias), size);
  return select(is_number, minimum(code, 254.0), 255.0);
}

}  // namespace

std::span<const SmallType> small_types() {
  using enum Kind;
  static const std::vector<SmallType> kTypes = {
      {"float8_e4m3fn", without_infinity, 8, 3, 7},
      {"float8_e4m3fnuz", without_negative_zero, 8, 3, 8},
      {"float8_e5m2", standard, 8, 2, 15},
      {"float8_e5m2fnuz", without_negative_zero, 8, 2, 16},
      {"uint4", unsigned_integer, 4},
      {"int4", signed_integer, 4},
      {"float4_e2m1fn", finite, 4, 1, 1},
      {"float8_e8m0fnu", power_of_two, 8, 0, 127},
      {"uint2", unsigned_integer, 2},
      {"int2", signed_integer, 2},
      {"float6_e2m3fn", finite, 6, 3, 1},
      {"float6_e3m2fn", finite, 6, 2, 3}};
  return kTypes;
}

Value decode(const Value& bits, const SmallType& type) {
  if (type.kind == Kind::unsigned_integer) return low_bits(bits, type.bits);
  if (type.kind == Kind::signed_integer) {
    const Value top =
        shifted(Operation::shift_left, bit_cast(bits, ElementType::int8), 8 - type.bits);
    return shifted(Operation::shift_right, top, 8 - type.bits);
  }
  const Value code = cast(low_bits(bits, type.bits), ElementType::int32);
  return type.kind == Kind::power_of_two ? decode_power(code) : decode_float(code, type);
}

Value encode(const Value& input, const SmallType& type, bool saturates,
             SmallType::Rounding rounding) {
  if (type.is_integer())
    return cast(low_bits(cast(input, ElementType::int64), type.bits), ElementType::uint8);
  const Value real = cast(input, ElementType::float32);
  if (type.kind == Kind::power_of_two)
    return cast(encode_power(absolute(real), saturates, rounding), ElementType::uint8);
  // Each exponent has evenly spaced values, whose codes go on from those of the one below.
  const Value size = minimum(absolute(real), 1e6);
  const Value exponent = maximum(
      shifted(Operation::shift_right, bit_cast(size, ElementType::int32), kFractionBits) - kBias,
      1.0 - type.bias);
  const Value per_unit = bit_cast(
      shifted(Operation::shift_left, (kBias + type.fraction_bits) - exponent, kFractionBits),
      ElementType::float32);
  Value code = (exponent + (type.bias - 1)) * (1 << type.fraction_bits) +
               cast(round(size * per_unit), ElementType::int32);
  const int sign = 1 << (type.bits - 1);
  code = minimum(code, largest_code(type) + (saturates || type.kind == Kind::finite ? 0 : 1));
  const Value is_number = equal(real, real);
  if (type.kind == Kind::without_negative_zero) {
    code = select(is_number, code, sign);
    return cast(select(sign_bit(real) & less(0.0, code), code | scalar_like(code, sign), code),
                ElementType::uint8);
  }
  code = select(is_number, code, type.kind == Kind::finite ? 0 : sign - 1);
  return cast(select(sign_bit(real), code + sign, code), ElementType::uint8);
}

}  // namespace sessile::ops
