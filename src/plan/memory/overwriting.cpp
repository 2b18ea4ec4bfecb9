#include <algorithm>

#include "plan/analysis/dependences.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

/// Whether the kernel reads the input only in the stage that writes the output, at the place that
/// it writes. A stage evaluates all its values before it stores any.
bool is_elementwise(const Kernel& kernel, BufferId input, BufferId output) {
  return std::ranges::all_of(kernel.stages, [&](const Stage& stage) {
    if (!reads_of(stage).contains(input)) return true;
    const auto store = std::ranges::find(stage.stores, output, &Store::buffer);
    return !stage.reduction && kernel.stream.block.constant() &&
           std::ranges::count(stage.stores, output, &Store::buffer) == 1 &&
           std::ranges::all_of(loads_of(roots_of(stage)), [&](const Scalar& load) {
             return load->buffer != input || load->indices == store->coordinates;
           });
  });
}

}  // namespace

void overwrite_inputs(Plan& plan, const Options& options) {
  if (options.successors.empty()) return;
  std::vector<std::vector<Kernel*>> readers(plan.buffers.size());
  std::vector<int> last_read(plan.buffers.size(), -1);
  std::vector<int> first_write(plan.buffers.size(), -1);
  for (int step = 0; step < std::ssize(plan.steps); ++step) {
    auto* kernel = std::get_if<Kernel>(&plan.steps[step]);
    if (kernel == nullptr) return;
    for (const BufferId buffer : reads_of(*kernel)) {
      readers[buffer].push_back(kernel);
      last_read[buffer] = step;
    }
    for (const Stage& stage : kernel->stages) {
      for (const Store& store : stage.stores) {
        if (first_write[store.buffer] < 0) first_write[store.buffer] = step;
      }
    }
  }
  std::vector<bool> is_taken = find_dense_buffers(plan);
  for (const Donation& donation : plan.donations)
    is_taken[donation.input] = is_taken[donation.output] = true;
  for (const auto& [from, to] : options.successors) {
    const BufferId input = plan.inputs.at(from);
    const BufferId output = plan.outputs.at(to);
    const int step = first_write[output];
    if (is_taken[input] || is_taken[output] || step < 0 || last_read[input] > step ||
        plan.buffers[input].type != plan.buffers[output].type ||
        plan.buffers[input].shape != plan.buffers[output].shape ||
        !is_elementwise(std::get<Kernel>(plan.steps[step]), input, output))
      continue;
    for (Kernel* kernel : readers[input]) {
      for (Stage& stage : kernel->stages) {
        rewrite(stage, {}, [&](const Scalar& node) {
          const bool is_moved = node->kind == ScalarKind::load && node->buffer == input;
          return is_moved ? make_load(node->type, output, node->indices) : node;
        });
      }
    }
    plan.donations.push_back({input, output});
    is_taken[output] = true;
  }
}

}  // namespace sessile::plan
