#include "backend/gpu/schedule.h"

#include <algorithm>

#include "backend/gpu/accesses.h"
#include "backend/gpu/rewrites.h"
#include "backend/gpu/teams.h"
#include "backend/gpu/tiles.h"
#include "plan/access.h"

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

/// Whether the stages would run faster one after another, each on all processors.
bool should_separate(const plan::Kernel& kernel, const plan::Plan& plan, const Target& target) {
  // One block takes about as long over so many elements as a launch does.
  constexpr int64_t kLongestPiece = 16 << 10;
  const bool is_few = 2 * plan::typical_count(kernel.shared) < target.processors;
  const auto is_slow = [&](plan::Stage stage) {
    if (is_few && plan::typical_count(all_variables(stage)) > kLongestPiece) return true;
    stage.variables.insert(stage.variables.begin(), kernel.shared.begin(), kernel.shared.end());
    return as_product(stage).has_value();
  };
  return std::ranges::any_of(kernel.stages, is_slow) && !as_chain(kernel, plan, target);
}

void fit(plan::Kernel kernel, plan::Plan& plan, const Target& target,
         std::vector<plan::Step>& steps) {
  if (!is_alone(kernel) && !should_separate(kernel, plan, target)) {
    fit_locals(kernel, plan, target);
    steps.emplace_back(std::move(kernel));
    return;
  }
  for (const plan::BufferId id : locals_of(kernel, plan)) move_to_workspace(id, kernel, plan);
  for (plan::Stage& stage : kernel.stages) {
    stage.variables.insert(stage.variables.begin(), kernel.shared.begin(), kernel.shared.end());
    pack_weights(stage, plan);
    for (plan::Stage& part : split_reduction(std::move(stage), plan, target)) {
      steps.emplace_back(plan::Kernel{{}, {std::move(part)}});
    }
  }
}

}  // namespace

plan::Options planner_options(const Target& target) {
  // A launch costs as much as a block's pass over a long row, so even one row is worth a kernel.
  return {.local_bytes = target.local_bytes(), .workers = 1, .group_contractions = false};
}

void prepare(plan::Plan& plan, const Target& target) {
  for (plan::Kernel& kernel : plan.preparation) fit_locals(kernel, plan, target);
  std::vector<plan::Step> steps;
  for (plan::Step& step : plan.steps) {
    if (auto* kernel = std::get_if<plan::Kernel>(&step)) {
      fit(std::move(*kernel), plan, target, steps);
      continue;
    }
    if (const auto* branch = std::get_if<plan::Branch>(&step)) {
      prepare(*branch->then_plan, target);
      prepare(*branch->else_plan, target);
    } else if (const auto* repeat = std::get_if<plan::Repeat>(&step)) {
      prepare(*repeat->body, target);
    }
    steps.push_back(std::move(step));
  }
  plan.steps = std::move(steps);
}

loop::Launch lower(const plan::Kernel& kernel, const plan::Plan& plan, const Target& target) {
  if (const auto product = is_alone(kernel) ? as_product(kernel.stages[0]) : std::nullopt) {
    return lower_product(kernel.stages[0], *product, choose_tiling(*product, target), plan, target);
  }
  if (const auto chain = as_chain(kernel, plan, target)) return lower_chain(*chain, plan, target);
  return lower_teams(kernel, plan, target);
}

}  // namespace sessile::gpu
