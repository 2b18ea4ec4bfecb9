#include "backend/gpu/schedule/key_tables.h"

#include "plan/analysis/access.h"

namespace sessile::gpu {

using plan::Scalar;

Scalar in_part(const Scalar& value, const Expr& line, const Expr& part, const Expr& within) {
  return substitute(
      value, {{number_of(line), minimum(part * extent_of(within) + within, extent_of(line) - 1)}});
}

Scalar Reducer::add(std::vector<plan::Kernel>& kernels, const std::vector<Expr>& variables,
                    plan::Reduction reduction) const {
  const ElementType type = reduction.term->type;
  const plan::BufferId buffer =
      plan.add({type, extents_of(variables), storage, "bounds of a mask"});
  reduction.variables = plan::without_constants(reduction.variables);
  plan::Stage stage{.variables = variables, .origins = whole.origins};
  stage.stores = {{buffer,
                   {position_of(variables)},
                   reduction.variables.empty() ? reduction.term : plan::make_reduced(type)}};
  if (!reduction.variables.empty()) stage.reduction = std::move(reduction);
  kernels.push_back({{}, {std::move(stage)}, "finds the blocks that attention may skip"});
  return plan::make_load(type, buffer, {position_of(variables)});
}

Scalar Reducer::is_below(std::vector<plan::Kernel>& kernels, const Scalar& operand,
                         const std::vector<Expr>& batches, const Expr& line, const Expr& piece,
                         int64_t length, std::vector<Expr> others, double limit) const {
  constexpr ElementType kType = ElementType::float32;
  const Expr within = plan::fresh_variable(length);
  others.insert(others.begin(), within);
  const Scalar magnitude =
      plan::apply(Operation::absolute, {cast(in_part(operand, line, piece, within), kType)});
  const Scalar largest = add(kernels, with(variables_in(operand, batches), piece),
                             {Operation::maximum, others, magnitude});
  return plan::apply(Operation::less, {largest, plan::make_number(kType, limit)});
}

Expr bound_in(const Scalar& table, const Expr& tile, const Expr& row, int rows, const Expr& keys,
              plan::Plan& plan) {
  plan.buffers[table->buffer].bounds_keys = true;
  const Expr& position = table->indices[0];
  return Expr::lookup(
      table->buffer,
      tile.constant() ? position : substitute(position, {{number_of(tile), row / rows}}), keys + 1);
}

bool is_bound(const Expr& value, const plan::Plan& plan) {
  const AtomNode* atom = value.atom();
  return atom != nullptr && atom->kind == AtomKind::lookup &&
         plan.buffers[atom->number].bounds_keys;
}

}  // namespace sessile::gpu
