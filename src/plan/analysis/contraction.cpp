#include "plan/analysis/contraction.h"

#include <algorithm>

namespace sessile::plan {

std::optional<std::array<Scalar, 2>> factors_of(const Stage& stage) {
  if (!stage.reduction || stage.is_sequential || stage.reduction->operation != Operation::add) {
    return std::nullopt;
  }
  const ScalarNode& term = *stage.reduction->term;
  if (term.kind != ScalarKind::operation || term.operation != Operation::multiply)
    return std::nullopt;
  return std::array{term.operands[0], term.operands[1]};
}

Contraction classify(const Scalar& left, const Scalar& right, const std::vector<Expr>& variables) {
  Contraction contraction{left, right, {}, {}, {}};
  for (const Expr& variable : variables) {
    if (!depends_on(right, variable)) {
      contraction.rows.push_back(variable);
    } else {
      (depends_on(left, variable) ? contraction.batches : contraction.columns).push_back(variable);
    }
  }
  return contraction;
}

std::optional<Contraction> as_contraction(const Stage& stage) {
  const auto factors = factors_of(stage);
  if (!factors || stage.variables.empty()) return std::nullopt;
  const auto& [first, second] = *factors;
  const bool is_in_first = depends_on(first, stage.variables.back());
  if (is_in_first == depends_on(second, stage.variables.back())) return std::nullopt;
  return is_in_first ? classify(second, first, stage.variables)
                     : classify(first, second, stage.variables);
}

}  // namespace sessile::plan
