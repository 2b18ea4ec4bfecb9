#pragma once

#include <cstdint>
#include <string>

#include "base/element_type.h"

namespace sessile {

/// One element of any type.
struct Literal {
  ElementType type = ElementType::float32;
  /// The element's bytes, zero-extended.
  uint64_t bits = 0;

  /// These two convert as `Operation::cast` does.
  static Literal from_double(ElementType type, double value);
  static Literal from_integer(ElementType type, int64_t value);

  double as_double() const;
  int64_t as_integer() const;

  bool operator==(const Literal&) const = default;
};

std::string to_string(const Literal& literal);

}  // namespace sessile
