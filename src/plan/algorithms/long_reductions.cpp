#include <algorithm>
#include <utility>

#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

constexpr int64_t kLongestReduction = 1 << 16;
constexpr int64_t kTermsInPart = 1 << 12;
/// Longer rows would span the heads of an attention, and tie them to one task.
constexpr int64_t kFewestTermsInRow = 32;

bool is_long(const Stage& stage) {
  if (!stage.reduction || stage.is_sequential) return false;
  // Many outputs give every worker its work, and would need many partial results.
  if (typical_count(stage.variables) > kTermsInPart) return false;
  return typical_count(stage.reduction->variables) > kLongestReduction;
}

BufferId add_partial_results(const Stage& stage, const Coordinates& place, Plan& plan) {
  const Buffer& target = plan.buffers[stage.stores[0].buffer];
  return plan.add({stage.reduction->term->type,
                   extents_of(place),
                   target.storage == Storage::prepared ? target.storage : Storage::workspace,
                   target.name,
                   {}});
}

/// For an open length, the parts are rows of the last few variables. They can then be reduced by
/// the kernel that computes them.
void reduce_rows(Stage& stage, Plan& plan) {
  Reduction& reduction = *stage.reduction;
  std::vector<Expr> outer = reduction.variables;
  std::vector<Expr> inner;
  while (!outer.empty() && typical_count(inner) < kFewestTermsInRow) {
    inner.insert(inner.begin(), outer.back());
    outer.pop_back();
  }
  // A product's partial results could outgrow its operands.
  if (outer.empty() || as_contraction(stage)) return;
  const ElementType type = reduction.term->type;
  Stage first = stage;
  first.variables.insert(first.variables.begin(), outer.begin(), outer.end());
  first.reduction = {reduction.operation, std::move(inner), reduction.term};
  const BufferId partial = add_partial_results(stage, first.variables, plan);
  first.stores = {{partial, first.variables, make_reduced(type)}};
  reduction.variables = std::move(outer);
  reduction.term = make_load(type, partial, first.variables);
  plan.steps.emplace_back(Kernel{{}, {std::move(first)}});
}

/// Adds the stages that reduce the parts, and makes `stage` reduce their results.
void reduce_parts(Stage& stage, Plan& plan) {
  Reduction& reduction = *stage.reduction;
  const Expr whole = *std::ranges::max_element(
      reduction.variables, {}, [](const Expr& variable) { return typical_count({variable}); });
  const Expr extent = extent_of(whole);
  const int64_t size =
      std::max<int64_t>(kTermsInPart * estimate(extent) / typical_count(reduction.variables), 1);
  const Expr part = fresh_variable(ceiling_divide(extent, size));
  Coordinates place = stage.variables;
  place.push_back(part);
  const ElementType type = reduction.term->type;
  const BufferId partial = add_partial_results(stage, place, plan);
  // The last, short part is a stage of its own, so that the others need no guard.
  const auto add_stage = [&](const Expr& position, const Expr& length) {
    if (length == 0) return;
    Stage first = stage;
    const Expr inner = fresh_variable(length);
    if (!position.constant()) first.variables.insert(first.variables.begin(), position);
    std::ranges::replace(first.reduction->variables, whole, inner);
    first.reduction->variables = without_constants(first.reduction->variables);
    first.reduction->term =
        substitute(reduction.term, {{number_of(whole), position * size + inner}});
    first.stores = {{partial, place, make_reduced(type)}};
    first.stores[0].coordinates.back() = position;
    if (first.reduction->variables.empty())
      first.stores[0].value = std::exchange(first.reduction, {})->term;
    plan.steps.emplace_back(Kernel{{}, {std::move(first)}});
  };
  add_stage(fresh_variable(extent / size), size);
  add_stage(extent / size, extent % size);
  reduction.variables = {part};
  reduction.term = make_load(type, partial, place);
}

}  // namespace

void split_long_reductions(Plan& plan) {
  for (Step& step : std::exchange(plan.steps, {})) {
    auto* kernel = std::get_if<Kernel>(&step);
    if (kernel != nullptr && is_long(kernel->stages[0])) {
      Stage& stage = kernel->stages[0];
      const bool is_fixed =
          element_count(extents_of(stage.reduction->variables)).constant().has_value();
      (is_fixed ? reduce_parts : reduce_rows)(stage, plan);
    }
    plan.steps.push_back(std::move(step));
  }
}

}  // namespace sessile::plan
