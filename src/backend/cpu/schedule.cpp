#include "backend/cpu/schedule.h"

#include "backend/cpu/elementwise.h"
#include "backend/cpu/reduction.h"
#include "backend/cpu/tiling.h"
#include "plan/access.h"

namespace sessile::cpu {
namespace {

void emit_stage(KernelBuilder& builder, const plan::Stage& stage, const std::optional<Product>& product,
                const CpuTarget& target) {
  if (!stage.reduction) {
    emit_elementwise(builder, stage, lane_variable(stage), target);
  } else if (stage.is_sequential) {
    emit_sequential(builder, stage, target);
  } else if (product) {
    emit_product(builder, stage, *product, target);
  } else if (reduces_along_memory(stage, builder.plan())) {
    emit_row_reduction(builder, stage, target);
  } else {
    emit_column_reduction(builder, stage, target);
  }
}

}  // namespace

plan::Options planner_options(const Machine& machine) {
  plan::Options options;
  options.local_bytes = machine.target.level2_bytes / 2;
  options.workers = machine.threads;
  options.convert_operands = false;
  return options;
}

loop::Launch lower(const plan::Kernel& kernel, const plan::Plan& plan, const Machine& machine) {
  std::vector<std::optional<Product>> products;
  products.reserve(kernel.stages.size());
  for (const plan::Stage& stage : kernel.stages) products.push_back(as_product(kernel, stage, plan, machine.target));
  const Tasks tasks = cut_into_tasks(kernel, products, plan, machine);

  KernelBuilder builder(plan);
  builder.bind_digits(tasks.variables, builder.task());
  for (size_t position = 0; position < tasks.stages.size(); ++position) {
    for (const plan::Store& store : tasks.stages[position].stores) {
      const plan::Buffer& buffer = plan.buffers[store.buffer];
      if (buffer.storage != plan::Storage::local) continue;
      builder.place(store.buffer, builder.reserve(buffer.type, element_count(buffer.shape) * tasks.shared_count));
    }
    emit_stage(builder, tasks.stages[position], products[position], machine.target);
  }
  return std::move(builder).finish(element_count(extents_of(tasks.variables)));
}

}  // namespace sessile::cpu
