#include "plan/cost/work.h"
#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"

namespace sessile::plan {
namespace {

int count_operations(const std::vector<Scalar>& roots) {
  int count = 0;
  plan::visit(roots,
              [&](const Scalar& node) { count += node->kind == ScalarKind::operation ? 1 : 0; });
  return count;
}

}  // namespace

Work work_of(const Kernel& kernel, const Plan& plan) {
  Work work;
  work.only_moves_data = true;
  std::map<BufferId, Expr> touched;
  const auto touch = [&](BufferId buffer, const Expr& position,
                         const std::vector<Expr>& variables) {
    Expr count = 1;
    for (const Expr& variable : variables) {
      if (depends_on(position, variable)) count = count * extent_of(variable);
    }
    touched[buffer] = touched[buffer] + count;
  };
  for (const Stage& stage : kernel.stages) {
    if (stage.is_fallback) continue;
    std::vector<Expr> variables = all_variables(stage);
    const std::vector<Expr> outer = outer_variables(kernel, stage);
    variables.insert(variables.end(), outer.begin(), outer.end());
    const Expr outputs =
        element_count(extents_of(outer)) * element_count(extents_of(stage.variables));
    std::vector<Scalar> values;
    for (const Store& store : stage.stores) {
      values.push_back(store.value);
      touch(store.buffer, store.coordinates[0], variables);
    }
    const std::vector<Scalar> loads = loads_of(roots_of(stage));
    for (const Scalar& load : loads) touch(load->buffer, load->indices[0], variables);
    work.flops = work.flops + outputs * count_operations(values);
    if (stage.reduction && stage.reduction->term) {
      const int each = factors_of(stage) ? 2 : 1 + count_operations({stage.reduction->term});
      work.flops = work.flops + element_count(extents_of(variables)) * each;
    }
    work.only_moves_data = work.only_moves_data && is_copy(stage);
    const Buffer& target = plan.buffers[stage.stores[0].buffer];
    // Staging within a task, which no operator of the model asked for, is part of a schedule.
    if (is_copy(stage) && (target.storage != Storage::local || !target.copy_reason.empty())) {
      work.copies.push_back(
          {target.name, element_count(extents_of(variables)) * 2 * size_of(target.type),
           stage.stores[0].is_update ? "a scatter writes its updates" : target.copy_reason});
    }
  }
  if (kernel.computed_percent < 100) work.flops = work.flops / 100 * kernel.computed_percent;

  for (const auto& [id, count] : touched) {
    const Buffer& buffer = plan.buffers[id];
    if (buffer.storage == Storage::local) continue;
    work.bytes = work.bytes + minimum(count, element_count(buffer.shape)) * size_of(buffer.type);
  }
  return work;
}

}  // namespace sessile::plan
