#include "plan/analysis/padded_load.h"

#include <algorithm>

#include "plan/analysis/access.h"

namespace sessile::plan {

Scalar PaddedLoad::from(BufferId buffer, Literal other_fill) const {
  return make_choice(guard, make_load(other_fill.type, buffer, load->indices),
                     make_literal(other_fill));
}

bool PaddedLoad::has_words(const Expr& variable, int count, const Plan& plan) const {
  return extent_of(variable).constant().value_or(1) % count == 0 &&
         stride_of(position_of(load, plan), variable) == 1 &&
         std::ranges::none_of(guard, [&](const Expr& test) { return depends_on(test, variable); });
}

std::optional<PaddedLoad> as_padded_load(const Scalar& operand) {
  if (operand->kind == ScalarKind::load) return PaddedLoad{operand};
  if (operand->kind != ScalarKind::choice || operand->operands[0]->kind != ScalarKind::load ||
      operand->operands[1]->kind != ScalarKind::literal)
    return std::nullopt;
  return PaddedLoad{operand->operands[0], operand->indices,
                    operand->operands[1]->literal.as_double()};
}

}  // namespace sessile::plan
