#include "base/literal.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace sessile {
namespace {

int width_of(ElementType type) { return 8 * size_of(type); }
uint64_t mask_of(ElementType type) { return ~uint64_t{0} >> (64 - width_of(type)); }

uint64_t to_bfloat16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return (bits >> 16) | 0x40;
  return (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

uint64_t to_float16(float value) {
  const uint64_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::abs(value);
  if (std::isnan(value)) return sign | 0x7e00;
  if (magnitude >= 65520.0F) return sign | 0x7c00;
  // A significand that rounds up to the next power of two carries into the exponent.
  const int exponent = std::max(std::ilogb(magnitude), -14);
  const auto significand = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  return sign | static_cast<uint64_t>(((exponent + 14) << 10) + significand);
}

double from_float16(uint64_t bits) {
  const int exponent = static_cast<int>(bits >> 10) & 31;
  const int fraction = static_cast<int>(bits) & 1023;
  double magnitude = std::ldexp(exponent == 0 ? 2 * fraction : 1024 + fraction, exponent - 25);
  if (exponent == 31) {
    magnitude = fraction == 0 ? std::numeric_limits<double>::infinity()
                              : std::numeric_limits<double>::quiet_NaN();
  }
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

uint64_t saturate(ElementType type, double value) {
  if (std::isnan(value)) return 0;
  const uint64_t mask = mask_of(type);
  if (is_unsigned_integer(type)) {
    if (value >= std::ldexp(1.0, width_of(type))) return mask;
    return value <= 0 ? 0 : static_cast<uint64_t>(value);
  }
  const double limit = std::ldexp(1.0, width_of(type) - 1);
  if (value >= limit) return mask >> 1;
  if (value <= -limit) return (mask >> 1) + 1;
  return static_cast<uint64_t>(static_cast<int64_t>(value)) & mask;
}

}  // namespace

Literal Literal::from_double(ElementType type, double value) {
  switch (type) {
    case ElementType::boolean:
      return {type, value != 0 ? 1U : 0U};
    case ElementType::float16:
      return {type, to_float16(static_cast<float>(value))};
    case ElementType::bfloat16:
      return {type, to_bfloat16(static_cast<float>(value))};
    case ElementType::float32:
      return {type, std::bit_cast<uint32_t>(static_cast<float>(value))};
    case ElementType::float64:
      return {type, std::bit_cast<uint64_t>(value)};
    default:
      return {type, saturate(type, value)};
  }
}

Literal Literal::from_integer(ElementType type, int64_t value) {
  if (type == ElementType::boolean) return {type, value != 0 ? 1U : 0U};
  if (type == ElementType::float64) return from_double(type, static_cast<double>(value));
  if (is_float(type)) return from_double(type, static_cast<float>(value));
  return {type, static_cast<uint64_t>(value) & mask_of(type)};
}

double Literal::as_double() const {
  switch (type) {
    case ElementType::float16:
      return from_float16(bits);
    case ElementType::bfloat16:
      return std::bit_cast<float>(static_cast<uint32_t>(bits << 16));
    case ElementType::float32:
      return std::bit_cast<float>(static_cast<uint32_t>(bits));
    case ElementType::float64:
      return std::bit_cast<double>(bits);
    case ElementType::uint64:
      return static_cast<double>(bits);
    default:
      return static_cast<double>(as_integer());
  }
}

int64_t Literal::as_integer() const {
  if (type == ElementType::boolean) return bits != 0 ? 1 : 0;
  if (is_float(type)) return static_cast<int64_t>(saturate(ElementType::int64, as_double()));
  if (is_unsigned_integer(type)) return static_cast<int64_t>(bits);
  const int unused = 64 - width_of(type);
  return static_cast<int64_t>(bits << unused) >> unused;
}

std::string to_string(const Literal& literal) {
  if (literal.type == ElementType::boolean) return literal.bits != 0 ? "true" : "false";
  if (is_unsigned_integer(literal.type)) return std::to_string(literal.bits);
  if (is_signed_integer(literal.type)) return std::to_string(literal.as_integer());
  const double value = literal.as_double();
  // Different literals of one type must have different text, which keys the cache of kernels.
  if (std::isnan(value)) return fmt::format("nan({:#x})", literal.bits);
  if (literal.type == ElementType::float64) return fmt::format("{}", value);
  return fmt::format("{}", static_cast<float>(value));
}

}  // namespace sessile
