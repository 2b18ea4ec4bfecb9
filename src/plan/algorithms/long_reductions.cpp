#include <algorithm>
#include <bit>
#include <utility>

#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/cost/alternatives.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

/// A reduction is long if it has this many parts.
constexpr int64_t kFewestParts = 16;
/// Longer rows would span the heads of an attention, and tie them to one task.
constexpr int64_t kFewestTermsInRow = 32;

/// A part's terms fill half of the first cache.
int64_t terms_in_part(const Hardware& hardware) {
  const int64_t fitting =
      std::max<int64_t>(std::bit_floor<uint64_t>(hardware.nearest_bytes) / 8, 2);
  return hardware.most_terms_in_part == 0 ? fitting
                                          : std::min(fitting, hardware.most_terms_in_part);
}

bool is_long(const Stage& stage, int64_t part) {
  if (!stage.reduction || stage.is_sequential) return false;
  // Many outputs give every worker its work, and would need many partial results.
  if (typical_count(stage.variables) > part) return false;
  return typical_count(stage.reduction->variables) > kFewestParts * part;
}

bool has_fixed_length(const Stage& stage) {
  return element_count(extents_of(stage.reduction->variables)).constant().has_value();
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

/// The kernels that reduce parts of about so many terms, and then their results.
std::vector<Kernel> reduce_parts(Stage stage, int64_t terms, Plan& plan) {
  std::vector<Kernel> kernels;
  Reduction& reduction = *stage.reduction;
  const Expr whole = *std::ranges::max_element(reduction.variables, {}, [](const Expr& variable) {
    return std::pair(!extent_of(variable).constant(), typical_count({variable}));
  });
  const Expr extent = extent_of(whole);
  const int64_t size = std::max<int64_t>(
      terms * estimate(extent) / std::max<int64_t>(typical_count(reduction.variables), 1), 1);
  // An open length has its short part even where that is empty.
  const Expr part = fresh_variable(extent % size == 0 ? extent / size : extent / size + 1);
  Coordinates place = stage.variables;
  place.push_back(part);
  const ElementType type = reduction.term->type;
  const BufferId partial = add_partial_results(stage, place, plan);
  // The last, short part is a stage of its own, so that the others need no guard.
  const auto add_stage = [&](const Expr& position, const Expr& length) {
    if (length == 0) return;
    Stage first = stage;
    const Expr inner = fresh_variable(length);
    if (position.has_variables()) first.variables.insert(first.variables.begin(), position);
    std::ranges::replace(first.reduction->variables, whole, inner);
    first.reduction->variables = without_constants(first.reduction->variables);
    first.reduction->term =
        substitute(reduction.term, {{number_of(whole), position * size + inner}});
    first.stores = {{partial, place, make_reduced(type)}};
    first.stores[0].coordinates.back() = position;
    if (first.reduction->variables.empty())
      first.stores[0].value = std::exchange(first.reduction, {})->term;
    kernels.push_back({{}, {std::move(first)}});
  };
  add_stage(fresh_variable(extent / size), size);
  add_stage(extent / size, extent % size);
  reduction.variables = {part};
  reduction.term = make_load(type, partial, place);
  kernels.push_back({{}, {std::move(stage)}});
  return kernels;
}

}  // namespace

void split_long_reductions(Plan& plan, const Hardware& hardware) {
  const int64_t terms = terms_in_part(hardware);
  for (Step& step : std::exchange(plan.steps, {})) {
    auto* kernel = std::get_if<Kernel>(&step);
    if (kernel != nullptr && is_long(kernel->stages[0], terms)) {
      Stage& stage = kernel->stages[0];
      if (has_fixed_length(stage)) {
        for (Kernel& part : reduce_parts(stage, terms, plan))
          plan.steps.emplace_back(std::move(part));
        continue;
      }
      reduce_rows(stage, plan);
    }
    plan.steps.push_back(std::move(step));
  }
}

void split_open_reductions(Plan& plan, const CostModel& model) {
  for (Step& step : std::exchange(plan.steps, {})) {
    const auto* kernel = std::get_if<Kernel>(&step);
    const Stage* stage =
        kernel != nullptr && kernel->stages.size() == 1 ? kernel->stages.data() : nullptr;
    if (stage == nullptr || !stage->reduction || stage->is_sequential || has_fixed_length(*stage) ||
        kernel->condition.holds != 1 || model.hardware().workers == 1) {
      plan.steps.push_back(std::move(step));
      continue;
    }
    add_alternatives({{*kernel}, reduce_parts(*stage, terms_in_part(model.hardware()), plan)},
                     {element_count(extents_of(stage->reduction->variables)),
                      element_count(extents_of(stage->variables))},
                     plan, model);
  }
}

}  // namespace sessile::plan
