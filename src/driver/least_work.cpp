#include "driver/least_work.h"

#include <map>

#include "plan/access.h"
#include "plan/contraction.h"
#include "plan/plan.h"

namespace sessile::driver {

LeastWork least_work(const plan::Plan& plan) {
  LeastWork work;
  std::map<plan::BufferId, Expr> touched;
  for (const plan::Step& step : plan.steps) {
    const auto* kernel = std::get_if<plan::Kernel>(&step);
    if (kernel == nullptr) continue;
    for (const plan::Stage& stage : kernel->stages) {
      std::vector<Expr> variables = all_variables(stage);
      variables.insert(variables.end(), kernel->shared.begin(), kernel->shared.end());
      if (factors_of(stage)) work.flops = work.flops + element_count(extents_of(variables)) * 2;
      const auto touch = [&](plan::BufferId buffer, const Expr& position) {
        const plan::Storage storage = plan.buffers[buffer].storage;
        if (storage == plan::Storage::workspace || storage == plan::Storage::local) return;
        Expr count = 1;
        for (const Expr& variable : variables) {
          if (depends_on(position, variable)) count = count * extent_of(variable);
        }
        touched[buffer] = touched[buffer] + count;
      };
      for (const plan::Store& store : stage.stores) touch(store.buffer, store.coordinates[0]);
      for (const plan::Scalar& load : plan::loads_of(roots_of(stage)))
        touch(load->buffer, load->indices[0]);
    }
  }
  for (const auto& [id, count] : touched) {
    const plan::Buffer& buffer = plan.buffers[id];
    work.bytes = work.bytes + minimum(count, element_count(buffer.shape)) * size_of(buffer.type);
  }
  return work;
}

}  // namespace sessile::driver
