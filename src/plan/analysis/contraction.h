#pragma once

#include <array>
#include <optional>

#include "plan/ir/stage.h"

namespace sessile::plan {

/// A stage seen as a batch of matrix products. Convolutions and einsums look the same: a window is
/// only an address with both row and reduction variables in it.
struct Contraction {
  /// Either may be a load, under choices and casts. The stage's last variable is a column.
  Scalar left;
  Scalar right;
  std::vector<Expr> batches;  ///< Both operands depend on these.
  std::vector<Expr> rows;     ///< `right` does not depend on these.
  std::vector<Expr> columns;  ///< Only `right` depends on these.
};

/// The two factors, if the stage is a sum of products.
std::optional<std::array<Scalar, 2>> factors_of(const Stage& stage);
Contraction classify(const Scalar& left, const Scalar& right, const std::vector<Expr>& variables);

/// Answers for a sum of products in which only one factor depends on the stage's last variable.
std::optional<Contraction> as_contraction(const Stage& stage);

}  // namespace sessile::plan
