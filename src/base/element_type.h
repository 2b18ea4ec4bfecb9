#pragma once

#include <cstdint>
#include <string_view>

namespace sessile {

/// A boolean is stored as one byte. Any byte but zero reads as true.
enum class ElementType : uint8_t {
  boolean,
  int8,
  int16,
  int32,
  int64,
  uint8,
  uint16,
  uint32,
  uint64,
  float16,
  bfloat16,
  float32,
  float64,
};

/// The name that NumPy uses.
std::string_view name_of(ElementType type);
int size_of(ElementType type);

constexpr bool is_float(ElementType type) { return type >= ElementType::float16; }
constexpr bool is_signed_integer(ElementType type) {
  return type >= ElementType::int8 && type <= ElementType::int64;
}
constexpr bool is_unsigned_integer(ElementType type) {
  return type >= ElementType::uint8 && type <= ElementType::uint64;
}
constexpr bool is_integer(ElementType type) {
  return is_signed_integer(type) || is_unsigned_integer(type);
}
constexpr bool is_narrow_float(ElementType type) {
  return type == ElementType::float16 || type == ElementType::bfloat16;
}

}  // namespace sessile
