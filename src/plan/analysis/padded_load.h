#pragma once

#include "plan/ir/plan.h"

namespace sessile::plan {

/// An operand that is a load where a guard holds, and a literal elsewhere.
struct PaddedLoad {
  Scalar load;
  Guard guard;
  /// Zero if there is no guard.
  double fill = 0;

  /// The same elements of another buffer, with another fill.
  Scalar from(BufferId buffer, Literal other_fill) const;
  /// Whether so many neighbours along the variable always lie side by side, to be read as one word.
  bool has_words(const Expr& variable, int count, const Plan& plan) const;
};

std::optional<PaddedLoad> as_padded_load(const Scalar& operand);

}  // namespace sessile::plan
