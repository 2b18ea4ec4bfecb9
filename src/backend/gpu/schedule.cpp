#include "backend/gpu/schedule.h"

#include <algorithm>

#include "backend/gpu/accesses.h"
#include "backend/gpu/rewrites.h"
#include "backend/gpu/teams.h"
#include "backend/gpu/tiles.h"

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

void fit_locals(plan::Kernel& kernel, plan::Plan& plan) {
  int64_t room = kLocalBytes;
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

}  // namespace

plan::Options planner_options(const Target& /*target*/) {
  // A launch costs as much as a block's pass over a long row, so even one row is worth a kernel.
  return {.local_bytes = kLocalBytes,
          .workers = 1,
          .group_contractions = false,
          .convert_operands = true};
}

void prepare(plan::Plan& plan, const Target& target) {
  for (plan::Kernel& kernel : plan.preparation) fit_locals(kernel, plan);
  std::vector<plan::Step> steps;
  for (plan::Step& step : plan.steps) {
    auto* kernel = std::get_if<plan::Kernel>(&step);
    if (kernel != nullptr && is_alone(*kernel)) {
      pack_weights(kernel->stages[0], plan);
      for (plan::Stage& stage : split_reduction(kernel->stages[0], plan, target)) {
        steps.emplace_back(plan::Kernel{{}, {std::move(stage)}});
      }
      continue;
    }
    if (kernel != nullptr) {
      fit_locals(*kernel, plan);
    } else if (const auto* branch = std::get_if<plan::Branch>(&step)) {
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
    return lower_product(kernel.stages[0], *product, choose_tiling(*product, target), plan);
  }
  return lower_teams(kernel, plan, target);
}

}  // namespace sessile::gpu
