#include "backend/gpu/schedule/schedule.h"

#include <fmt/format.h>

#include <algorithm>

#include "backend/gpu/schedule/accesses.h"
#include "backend/gpu/schedule/alternatives.h"
#include "backend/gpu/schedule/attention.h"
#include "backend/gpu/schedule/group_tiles.h"
#include "backend/gpu/schedule/hardware.h"
#include "backend/gpu/schedule/masks.h"
#include "backend/gpu/schedule/rewrites.h"
#include "backend/gpu/schedule/side_by_side.h"
#include "backend/gpu/schedule/teams.h"
#include "backend/gpu/schedule/tiles.h"
#include "plan/algorithms/widening.h"
#include "plan/analysis/access.h"
#include "plan/cost/alternatives.h"

namespace sessile::gpu {
namespace {

/// Gives each value of the shared variables its own part of a buffer in the workspace.
void move_to_workspace(plan::BufferId id, plan::Kernel& kernel, plan::Plan& plan) {
  plan::Buffer& buffer = plan.buffers[id];
  const Expr start =
      flatten(kernel.shared, extents_of(kernel.shared)) * element_count(buffer.shape);
  buffer.shape.insert(buffer.shape.begin(), count_of(kernel.shared));
  buffer.storage = plan::Storage::workspace;
  for (plan::Stage& stage : kernel.stages) {
    rewrite(stage, {}, [&](const plan::Scalar& node) {
      if (node->kind != plan::ScalarKind::load || node->buffer != id) return node;
      return plan::make_load(node->type, id, {start + node->indices[0]});
    });
    for (plan::Store& store : stage.stores) {
      if (store.buffer == id) store.coordinates[0] = start + store.coordinates[0];
    }
  }
}

void fit_locals(plan::Kernel& kernel, plan::Plan& plan, const Target& target) {
  int64_t room = target.local_bytes();
  for (const plan::BufferId id : locals_of(kernel, plan)) {
    const auto bytes =
        (element_count(plan.buffers[id].shape) * size_of(plan.buffers[id].type)).constant();
    if (bytes && *bytes + kVectorBytes <= room) {
      room -= *bytes + kVectorBytes;
    } else {
      move_to_workspace(id, kernel, plan);
    }
  }
}

bool is_alone(const plan::Kernel& kernel) {
  return kernel.stages.size() == 1 && kernel.shared.empty();
}

plan::Stage with_shared(plan::Stage stage, const plan::Kernel& kernel) {
  stage.variables.insert(stage.variables.begin(), kernel.shared.begin(), kernel.shared.end());
  return stage;
}

/// Why the stages would run faster one after another, each on all processors, if they would.
std::string_view reason_to_separate(const plan::Kernel& kernel, const plan::Plan& plan,
                                    const Target& target) {
  // One block takes about as long over so many elements as a launch does.
  constexpr int64_t kLongestPiece = 16 << 10;
  if (as_chain(kernel, plan, target)) return {};
  const bool is_few = 2 * plan::typical_count(kernel.shared) < target.processors;
  for (const plan::Stage& stage : kernel.stages) {
    if (as_product(with_shared(stage, kernel)))
      return "not fused: the product is faster in tiles of its own";
    if (is_few && plan::typical_count(all_variables(stage)) > kLongestPiece)
      return "not fused: the stages share too few rows for the processors";
  }
  return {};
}

/// Cuts the kernel around each product, or else between all stages.
std::vector<plan::Kernel> separate(plan::Kernel kernel, plan::Plan& plan) {
  std::vector<bool> is_product;
  for (const plan::Stage& stage : kernel.stages)
    is_product.push_back(as_contraction(with_shared(stage, kernel)).has_value());
  const bool has_products = std::ranges::count(is_product, true) != 0;
  std::vector<size_t> part_of;
  std::map<plan::BufferId, size_t> last_reader;
  for (size_t stage = 0, part = 0; stage < kernel.stages.size(); ++stage) {
    if (stage > 0 && (!has_products || is_product[stage] || is_product[stage - 1])) ++part;
    part_of.push_back(part);
    for (const plan::BufferId id : reads_of(kernel.stages[stage])) last_reader[id] = part;
  }
  for (size_t stage = 0; stage < kernel.stages.size(); ++stage) {
    for (const plan::BufferId id : locals_of({{}, {kernel.stages[stage]}}, plan)) {
      if (last_reader[id] != part_of[stage]) move_to_workspace(id, kernel, plan);
    }
  }
  std::vector<plan::Kernel> parts(part_of.back() + 1, {kernel.shared, {}, kernel.reason});
  for (size_t stage = 0; stage < kernel.stages.size(); ++stage)
    parts[part_of[stage]].stages.push_back(std::move(kernel.stages[stage]));
  return parts;
}

void fit(plan::Kernel kernel, plan::Plan& plan, const Target& target, MaskBounds& masks,
         std::vector<plan::Step>& steps);

void fit_alternative(plan::Kernel kernel, plan::Plan& plan, const Target& target, MaskBounds& masks,
                     std::vector<plan::Step>& steps) {
  if (is_alone(kernel)) {
    for (plan::Stage& part : split_reduction(kernel.stages[0], plan, target, kernel.usual_rows))
      steps.emplace_back(plan::Kernel{
          .stages = {std::move(part)}, .reason = kernel.reason, .usual_rows = kernel.usual_rows});
  } else if (const auto recomputation = as_recomputation(kernel, plan, target)) {
    for (plan::Kernel& check : masks.bound(kernel, *recomputation)) {
      check.condition = kernel.condition;
      fit(std::move(check), plan, target, masks, steps);
    }
    steps.emplace_back(std::move(kernel));
  } else if (const auto attention = as_fused_attention(kernel, plan, target)) {
    std::vector<plan::Kernel> parts = split_keys(std::move(kernel), *attention, plan, target);
    const plan::Condition pays =
        parts.size() == 1 ? where_skipping_pays(*attention) : plan::Condition{0};
    if (pays.holds != 0) {
      plan::Kernel bounded = parts[0];
      bounded.condition = plan::both(bounded.condition, pays);
      for (plan::Kernel& check : masks.bound(bounded, *attention)) {
        check.condition = bounded.condition;
        fit(std::move(check), plan, target, masks, steps);
      }
      steps.emplace_back(std::move(bounded));
      if (pays.holds == 1) return;
      parts[0].condition =
          plan::both(parts[0].condition, {1 - pays.holds, "not (" + pays.words + ")"});
    }
    steps.insert(steps.end(), parts.begin(), parts.end());
  } else if (const auto reason = reason_to_separate(kernel, plan, target); !reason.empty()) {
    kernel.reason = reason;
    const plan::Condition condition = kernel.condition;
    for (plan::Kernel& part : separate(std::move(kernel), plan)) {
      part.condition = condition;
      fit(std::move(part), plan, target, masks, steps);
    }
  } else {
    fit_locals(kernel, plan, target);
    steps.emplace_back(std::move(kernel));
  }
}

void fit(plan::Kernel kernel, plan::Plan& plan, const Target& target, MaskBounds& masks,
         std::vector<plan::Step>& steps) {
  masks.forget_what_changes(kernel);
  for (plan::Stage& stage : kernel.stages) {
    if (target.has_float64) widen_accumulator(stage, false);
  }
  if (kernel.stages.size() == 1) {
    kernel.stages[0] = with_shared(kernel.stages[0], kernel);
    kernel.shared.clear();
    if (kernel.most_rows != 1) adapt_encoded(kernel.stages[0], false, plan);
    pack_weights(kernel.stages[0], plan);
  }
  for (plan::Kernel& alternative : alternatives_of(kernel, plan, target)) {
    if (kernel.most_rows == 1) adapt_encoded(alternative.stages[0], true, plan);
    const plan::Condition condition = alternative.condition;
    const size_t first = steps.size();
    fit_alternative(std::move(alternative), plan, target, masks, steps);
    for (plan::Step& step : std::span(steps).subspan(first)) {
      plan::Condition& own = std::get<plan::Kernel>(step).condition;
      if (own.holds == 1) own = condition;
    }
  }
}

}  // namespace

plan::Options planner_options(const Target& target) {
  // A launch costs as much as storing and loading a few million results.
  return {.hardware = hardware_of(target),
          .group_contractions = false,
          .activation_byte = ElementType::int8,
          .multiply_bytes = true,
          .decode_weights = true,
          .recompute_pairs = true,
          .fewest_sliced_results = 4 << 20};
}

void prepare(plan::Plan& plan, const Target& target) {
  for (plan::Kernel& kernel : plan.preparation) fit_locals(kernel, plan, target);
  std::vector<plan::Step> steps;
  MaskBounds masks(plan);
  for (plan::Step& step : plan.steps) {
    if (auto* kernel = std::get_if<plan::Kernel>(&step)) {
      fit(std::move(*kernel), plan, target, masks, steps);
      continue;
    }
    if (const auto* branch = std::get_if<plan::Branch>(&step)) {
      prepare(*branch->then_plan, target);
      prepare(*branch->else_plan, target);
    } else if (const auto* repeat = std::get_if<plan::Repeat>(&step)) {
      prepare(*repeat->body, target);
    }
    masks.forget_all();
    steps.push_back(std::move(step));
  }
  plan.steps = std::move(steps);
  join_independent_kernels(plan, target);
}

loop::Launch lower(const plan::Kernel& kernel, const plan::Plan& plan, const Target& target) {
  if (const auto product =
          is_alone(kernel) ? as_product(kernel.stages[0], kernel.usual_rows) : std::nullopt) {
    const plan::Stage& stage = kernel.stages[0];
    const Tiling tiling = choose_tiling(*product, stage.schedule, plan, target);
    loop::Launch launch = (tiling.unit == Unit::group ? lower_group_product : lower_product)(
        stage, *product, tiling, plan, target);
    launch.reason = fmt::format("in tiles of {} by {}{}", tiling.rows, tiling.columns,
                                tiling.unit != Unit::group ? ""
                                : tiling.turns > 1         ? ", by groups that take turns"
                                                           : ", by groups");
    return launch;
  }
  if (const auto recomputation = as_recomputation(kernel, plan, target))
    return lower_recomputation(*recomputation, plan, target);
  if (const auto attention = as_fused_attention(kernel, plan, target))
    return (attention->scoring_tiles.unit == Unit::group ? lower_group_attention : lower_attention)(
        *attention, plan, target);
  if (const auto chain = as_chain(kernel, plan, target)) return lower_chain(*chain, plan, target);
  return lower_teams(kernel, plan, target);
}

}  // namespace sessile::gpu
