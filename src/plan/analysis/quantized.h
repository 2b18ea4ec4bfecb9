#pragma once

#include "plan/analysis/definitions.h"

namespace sessile::plan {

/// A value that is `(code - zero) * scale`, however a model spells that.
struct Quantized {
  /// An integer within `range`.
  Scalar code;
  Range range;
  /// An integer or a float, or null for none.
  Scalar zero;
  /// Null if the value is an integer.
  Scalar scale;
  /// For the code of a small float, that float, with the reduction's result in the code's place.
  Scalar meaning;
};

/// Answers for a float whose codes take at most a byte, and for an int32.
std::optional<Quantized> as_quantized(const Scalar& value, const Sources& sources);

/// The most consecutive values of a variable, from multiples of that count on, over which the scale
/// and the zero point stay the same.
int64_t block_along(const Quantized& value, const Expr& variable);

}  // namespace sessile::plan
