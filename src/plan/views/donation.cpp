#include <algorithm>

#include "plan/analysis/dependences.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

/// Whether the stage fills a buffer with the input's elements, each in its own place.
bool is_identity(const Stage& stage, BufferId input, const Plan& plan) {
  const Scalar& value = stage.stores[0].value;
  const Buffer& output = plan.buffers[stage.stores[0].buffer];
  if (stage.reduction || value->kind != ScalarKind::load || value->buffer != input ||
      output.shape != plan.buffers[input].shape) {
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
  Donor(Plan& plan, bool is_in_loop)
      : plan_(plan),
        is_dense_(find_dense_buffers(plan)),
        is_in_loop_(is_in_loop),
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
    if (is_dense_[input]) return;
    const std::vector<size_t>& readers = readers_[input];
    const auto copy = std::ranges::find_if(readers, [&](size_t reader) {
      const Stage& stage = *stages_[reader];
      return !stage.stores.empty() && may_receive(stage.stores[0].buffer) &&
             is_identity(stage, input, plan_);
    });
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
    plan_.buffers[store.buffer].storage = Storage::output;
  }

 private:
  /// What an inner loop or a branch is given leaves the plan too.
  bool may_receive(BufferId buffer) const {
    const Storage storage = plan_.buffers[buffer].storage;
    return storage == Storage::output ||
           (is_in_loop_ && storage == Storage::workspace && is_dense_[buffer]);
  }

  Plan& plan_;
  std::vector<bool> is_dense_;
  bool is_in_loop_;
  std::vector<Stage*> stages_;
  std::vector<std::vector<size_t>> readers_;
  std::vector<std::vector<size_t>> writers_;
};

}  // namespace

void donate_inputs(Plan& plan, const Options& options) {
  if (options.donated.empty()) return;
  Donor donor(plan, options.is_in_loop);
  for (const int position : std::set<int>(options.donated.begin(), options.donated.end()))
    donor.donate(plan.inputs[position]);
  for (BufferId id = 0; options.is_in_loop && id < std::ssize(plan.buffers); ++id) {
    if (plan.buffers[id].storage == Storage::result) donor.donate(id);
  }
  std::erase_if(plan.steps, [](const Step& step) {
    const auto* kernel = std::get_if<Kernel>(&step);
    return kernel != nullptr && kernel->stages[0].stores.empty();
  });
}

}  // namespace sessile::plan
