#include <algorithm>

#include "base/error.h"
#include "plan/analysis/access.h"
#include "plan/analysis/dependences.h"
#include "plan/ir/aliasing.h"
#include "plan/planner.h"

namespace sessile::plan {
namespace {

class Verifier {
 public:
  Verifier(const Plan& plan, bool is_finished)
      : plan_(plan), is_finished_(is_finished), is_written_(plan.buffers.size()) {}

  void run() {
    for (const Donation& donation : plan_.donations) is_written_[donation.output] = true;
    for (const Kernel& kernel : plan_.preparation) check(kernel, true);
    for (const Step& step : plan_.steps) {
      if (const auto* kernel = std::get_if<Kernel>(&step))
        check(*kernel, !is_finished_ && is_preparation(*kernel, plan_));
      for (const Plan* nested : nested_plans(step)) verify(*nested);
    }
    for (const BufferId output : plan_.outputs)
      ensure(is_ready(output), "an output is never written");
  }

 private:
  bool is_ready(BufferId id) const {
    const Buffer& buffer = plan_.buffers[id];
    return is_written_[id] || buffer.storage == Storage::input ||
           buffer.storage == Storage::constant || buffer.storage == Storage::result ||
           element_count(buffer.shape) == 0;
  }

  bool fits(const Coordinates& coordinates, BufferId id) const {
    return coordinates.size() == 1 ||
           (!is_finished_ && coordinates.size() == plan_.buffers[id].shape.size());
  }

  static void check_variables(const Kernel& kernel, const Stage& stage) {
    std::vector<Expr> bound = all_variables(stage);
    std::ranges::copy(outer_variables(kernel, stage), std::back_inserter(bound));
    ensure(std::ranges::none_of(
               bound, [](const Expr& variable) { return variable.constant().has_value(); }),
           "a stage has a variable of extent one");
    visit_indices(stage, [&](const Expr& index) {
      visit_atoms(index, [&](const Atom& atom) {
        ensure(atom->kind != AtomKind::variable ||
                   std::ranges::count(bound, Expr::from_atom(atom)) == 1,
               "a stage uses a variable that it does not bind once");
      });
    });
  }

  void check(const Kernel& kernel, bool is_preparation) {
    for (const Stage& stage : kernel.stages) {
      check_variables(kernel, stage);
      for (const BufferId buffer : reads_of(stage))
        ensure(is_ready(buffer), "a buffer is read before it is written");
      for (const Scalar& load : loads_of(roots_of(stage))) {
        ensure(fits(load->indices, load->buffer) && load->type == plan_.buffers[load->buffer].type,
               "a load does not fit its buffer");
        ensure(!is_preparation || is_known_before_running(load, plan_),
               "preparation depends on a run");
      }
      for (const Store& store : stage.stores) {
        const Buffer& buffer = plan_.buffers[store.buffer];
        ensure(fits(store.coordinates, store.buffer) && store.value->type == buffer.type,
               "a store does not fit its buffer");
        ensure(buffer.storage != Storage::input && buffer.storage != Storage::constant &&
                   is_preparation == (buffer.storage == Storage::prepared),
               "a stage stores where it may not");
        ensure(!store.is_update || is_ready(store.buffer),
               "a buffer is updated before it is written");
        is_written_[store.buffer] = true;
      }
    }
    for (const Stage& stage : kernel.stages) {
      for (const Store& store : stage.stores) {
        if (plan_.buffers[store.buffer].storage == Storage::local)
          is_written_[store.buffer] = false;
      }
    }
  }

  const Plan& plan_;
  bool is_finished_;
  std::vector<bool> is_written_;
};

}  // namespace

void verify(const Plan& plan) {
  Verifier(plan, true).run();
  verify_aliasing(plan);
}

void verify_unfinished(const Plan& plan) {
  Verifier(plan, false).run();
  verify_aliasing(plan);
}

}  // namespace sessile::plan
