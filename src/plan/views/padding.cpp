// Schedules resolve a window's padding outside their inner loop, which runs along channels. In the
// gradient by a convolution's weights that loop runs along the image, across the border.

#include <algorithm>
#include <utility>

#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/analysis/dependences.h"
#include "plan/analysis/padded_load.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

/// Whether some test slides a few results along a longer reduction.
bool is_tested_along_the_sum(const Scalar& operand, const Stage& stage) {
  return std::ranges::any_of(operand->indices, [&](const Expr& condition) {
    const Scalar test = make_index(condition);
    const int64_t results = typical_count(variables_in(test, stage.variables));
    return results > 1 && results < typical_count(variables_in(test, stage.reduction->variables));
  });
}

/// Gives the operand as a load from a copy that holds the padding, and adds the copy to `steps`.
Scalar from_padded_copy(const Scalar& operand, const Stage& reader, Plan& plan,
                        std::vector<Step>& steps) {
  const Scalar& load = operand->operands[0];
  Buffer padded = plan.buffers[load->buffer];
  Guard remaining = operand->indices;
  Guard inside;
  Coordinates axes;
  Coordinates source;
  Coordinates place;
  for (size_t axis = 0; axis < padded.shape.size(); ++axis) {
    const Expr& index = load->indices[axis];
    const Expr last = padded.shape[axis] - 1;
    const auto is_bound = [&](const Expr& condition) {
      return condition == index || condition == last - index;
    };
    const auto [lower, upper] = index.interval();
    const bool is_padded = std::erase_if(remaining, is_bound) != 0;
    // An open kernel reaches arbitrarily far.
    if (is_padded && (!last.constant() || upper - lower >= Expr::kLargestSymbol / 4))
      return operand;
    if (is_padded) padded.shape[axis] = upper - lower + 1;
    axes.push_back(fresh_variable(padded.shape[axis]));
    source.push_back(axes.back() + (is_padded ? lower : 0));
    place.push_back(index - (is_padded ? lower : 0));
    inside.insert(inside.end(), {source.back(), last - source.back()});
  }
  const bool is_cheap = 2 * typical_count(axes) < typical_count(all_variables(reader)) &&
                        typical_count(axes) <= 4 * source_size(load, plan);
  if (!remaining.empty() || !is_cheap) return operand;
  const BufferId buffer = plan.add({load->type, padded.shape, Storage::workspace, padded.name, {}});
  plan.buffers[buffer].copy_reason = "a long sum would otherwise test for padding at every step";
  Stage copy;
  copy.variables = without_constants(axes);
  copy.stores = {
      {buffer, axes,
       make_choice(inside, make_load(load->type, load->buffer, source), operand->operands[1])}};
  inherit(copy, reader);
  steps.emplace_back(Kernel{{}, {std::move(copy)}});
  return make_load(load->type, buffer, place);
}

}  // namespace

void copy_padded_operands(Plan& plan) {
  for (Step& step : std::exchange(plan.steps, {})) {
    auto* kernel = std::get_if<Kernel>(&step);
    auto factors =
        kernel && !is_preparation(*kernel, plan) ? factors_of(kernel->stages[0]) : std::nullopt;
    for (size_t side = 0; factors && side < factors->size(); ++side) {
      Stage& stage = kernel->stages[0];
      Scalar& factor = factors->at(side);
      if (factor->kind != ScalarKind::choice || !as_padded_load(factor) ||
          !is_tested_along_the_sum(factor, stage))
        continue;
      factor = from_padded_copy(factor, stage, plan, plan.steps);
      stage.reduction->term =
          make_operation(Operation::multiply, factor->type, {factors->begin(), factors->end()});
    }
    plan.steps.push_back(std::move(step));
  }
}

}  // namespace sessile::plan
