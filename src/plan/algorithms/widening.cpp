#include "plan/algorithms/widening.h"

namespace sessile::plan {

void widen_accumulator(Stage& stage, bool running_sums) {
  constexpr int64_t kMostNarrowFactors = 64;
  constexpr ElementType kWide = ElementType::float64;
  if (!stage.reduction || !stage.reduction->term) return;
  const auto [operation, variables, term, may_round] = *stage.reduction;
  const ElementType type = term->type;
  const bool is_long_product =
      operation == Operation::multiply &&
      element_count(extents_of(variables)).interval().upper > kMostNarrowFactors;
  const bool is_running_sum = operation == Operation::add && stage.is_sequential;
  if (!is_float(type) || type == kWide || !(is_long_product || (running_sums && is_running_sum)))
    return;
  rewrite(stage, {}, [&](const Scalar& node) {
    return node->kind == ScalarKind::reduced
               ? make_operation(Operation::cast, type, {make_reduced(kWide)})
               : node;
  });
  stage.reduction->term = make_operation(Operation::cast, kWide, {term});
}

}  // namespace sessile::plan
