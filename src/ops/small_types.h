#pragma once

// Numbers of at most eight bits. A graph holds their bits in uint8, and converts to compute.

#include <span>
#include <string_view>

#include "ops/value.h"

namespace sessile::ops {

struct SmallType {
  enum class Kind : uint8_t {
    unsigned_integer,
    signed_integer,
    standard,               ///< As in IEEE 754.
    without_infinity,       ///< NaN has all bits set.
    without_negative_zero,  ///< Nor infinities. NaN has the bits of a negative zero.
    finite,                 ///< No NaN either.
    power_of_two,           ///< Only an exponent. NaN has all bits set.
  };
  /// For powers of two. All else rounds to the nearest, and ties to even.
  enum class Rounding : uint8_t { up, down, nearest };

  /// As in the package ml_dtypes.
  std::string_view name;
  Kind kind = Kind::unsigned_integer;
  int bits = 8;
  int fraction_bits = 0;
  int bias = 0;

  bool is_integer() const { return kind <= Kind::signed_integer; }
  /// Of an integer type.
  int lowest() const { return kind == Kind::signed_integer ? -(1 << (bits - 1)) : 0; }
};

/// In the order in which ONNX numbers them.
std::span<const SmallType> small_types();

/// Gives int8 or uint8 for integers, and float32 for floats.
Value decode(const Value& bits, const SmallType& type);
/// To an integer type, floats are truncated, and what is out of range wraps.
/// A float that is too large becomes the largest one if it `saturates`, and else an
/// infinity or a NaN where the type has those.
Value encode(const Value& input, const SmallType& type, bool saturates,
             SmallType::Rounding rounding = SmallType::Rounding::up);

}  // namespace sessile::ops
