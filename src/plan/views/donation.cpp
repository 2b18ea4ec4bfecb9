#include <algorithm>

#include "plan/analysis/dependences.h"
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

class Donor {
 public:
  explicit Donor(Plan& plan)
      : plan_(plan),
        stages_(stages_of(plan)),
        readers_(plan.buffers.size()),
        writers_(plan.buffers.size()) {
    for (size_t position = 0; position < stages_.size(); ++position) {
      for (const BufferId buffer : reads_of(*stages_[position]))
        readers_[buffer].push_back(position);
      writers_[stages_[position]->stores[0].buffer].push_back(position);
    }
  }

  /// Leaves the copy that it removes without stores.
  void donate(BufferId input) {
    const std::vector<size_t>& readers = readers_[input];
    const auto copy = std::ranges::find_if(
        readers, [&](size_t reader) { return is_identity(*stages_[reader], input, plan_); });
    if (copy == readers.end()) return;
    const Store store = stages_[*copy]->stores[0];
    const auto overwrites = [&](size_t writer) {
      return writer != *copy && writer <= readers.back();
    };
    if (std::ranges::any_of(writers_[store.buffer], overwrites)) {
      plan_.buffers[store.buffer].copy_reason =
          "the donated input is still read after the update begins";
      return;
    }
    stages_[*copy]->stores.clear();
    for (const size_t reader : readers)
      relocate(*stages_[reader], input, store.buffer, std::identity());
    plan_.aliases.push_back({input, tensor_of(store)});
    plan_.donations.push_back({input, store.buffer});
  }

 private:
  Plan& plan_;
  std::vector<Stage*> stages_;
  std::vector<std::vector<size_t>> readers_;
  std::vector<std::vector<size_t>> writers_;
};

}  // namespace

void donate_inputs(Plan& plan, const std::vector<int>& donated) {
  if (donated.empty()) return;
  const std::vector<bool> is_dense = find_dense_buffers(plan);
  Donor donor(plan);
  for (const int position : std::set<int>(donated.begin(), donated.end())) {
    if (!is_dense[plan.inputs[position]]) donor.donate(plan.inputs[position]);
  }
  std::erase_if(plan.steps, [](const Step& step) {
    const auto* kernel = std::get_if<Kernel>(&step);
    return kernel != nullptr && kernel->stages[0].stores.empty();
  });
}

}  // namespace sessile::plan
