#include <algorithm>

#include "plan/passes.h"

namespace sessile::plan {
namespace {

/// Whether the stage fills an output with the input's elements, each in its own place.
bool is_identity(const Stage& stage, BufferId input, const Plan& plan) {
  const Scalar& value = stage.stores[0].value;
  const Buffer& output = plan.buffers[stage.stores[0].buffer];
  if (stage.reduction || value->kind != ScalarKind::load || value->buffer != input ||
      output.storage != Storage::output || output.shape != plan.buffers[input].shape) {
    return false;
  }
  // A scatter into a reshaped input reaches both sides through divisions.
  Stage split = stage;
  split_divided_variables(split);
  const Store& store = split.stores[0];
  return store.value->indices == store.coordinates &&
         invert(store.coordinates, output.shape, store.coordinates);
}

void donate(Plan& plan, BufferId input) {
  const auto stage_of = [](const Step& step) -> const Stage* {
    const auto* kernel = std::get_if<Kernel>(&step);
    return kernel == nullptr ? nullptr : kernel->stages.data();
  };
  const auto copy = std::ranges::find_if(plan.steps, [&](const Step& step) {
    return stage_of(step) != nullptr && is_identity(*stage_of(step), input, plan);
  });
  if (copy == plan.steps.end()) return;
  const BufferId output = stage_of(*copy)->stores[0].buffer;
  bool is_overwritten = false;
  for (const Step& step : plan.steps) {
    const Stage* stage = stage_of(step);
    if (stage == nullptr || &step == &*copy) continue;
    is_overwritten = is_overwritten || stage->stores[0].buffer == output;
    if (is_overwritten && reads_of(*stage).contains(input)) {
      plan.buffers[output].copy_reason = "the donated input is still read after the update begins";
      return;
    }
  }
  plan.aliases.push_back({input, tensor_of(stage_of(*copy)->stores[0])});
  plan.steps.erase(copy);
  for (Stage* stage : stages_of(plan)) relocate(*stage, input, output, std::identity());
  plan.donations.push_back({input, output});
}

}  // namespace

void donate_inputs(Plan& plan, const std::vector<int>& donated) {
  const std::vector<bool> is_dense = find_dense_buffers(plan);
  for (const int position : std::set<int>(donated.begin(), donated.end())) {
    if (!is_dense[plan.inputs[position]]) donate(plan, plan.inputs[position]);
  }
}

}  // namespace sessile::plan
