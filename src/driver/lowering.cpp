#include "driver/lowering.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/error.h"
#include "plan/analysis/contraction.h"
#include "plan/cost/work.h"
#include "runtime/host/shared_work.h"
#include "runtime/interruption.h"

namespace sessile::driver {
namespace {

runtime::Storage storage_of(plan::Storage storage) {
  switch (storage) {
    case plan::Storage::input:
      return runtime::Storage::input;
    case plan::Storage::output:
      return runtime::Storage::output;
    case plan::Storage::constant:
      return runtime::Storage::constant;
    case plan::Storage::prepared:
      return runtime::Storage::prepared;
    case plan::Storage::workspace:
      return runtime::Storage::workspace;
    case plan::Storage::result:
      return runtime::Storage::result;
    case plan::Storage::local:
      return runtime::Storage::unused;
  }
  throw InternalError("a buffer has no storage");
}

std::string_view kind_of(const plan::Kernel& kernel, const plan::Work& work) {
  const auto any_stage = [&](auto holds) { return std::ranges::any_of(kernel.stages, holds); };
  if (work.only_moves_data) return "copy";
  if (any_stage([](const auto& stage) { return plan::as_contraction(stage).has_value(); })) {
    return "contraction";
  }
  if (any_stage([](const auto& stage) { return stage.is_sequential; })) return "sequential";
  if (any_stage([](const auto& stage) { return stage.reduction.has_value(); })) return "reduction";
  return "elementwise";
}

runtime::Description describe(const plan::Kernel& kernel, const plan::Plan& plan, int number,
                              const std::string& schedule_reason) {
  const plan::Work work = plan::work_of(kernel, plan);
  runtime::Description description;
  description.name = fmt::format("{}_{}", kind_of(kernel, work), number);
  description.flops = work.flops;
  description.bytes = work.bytes;
  const std::string guard =
      kernel.condition.holds == 1 ? "" : "taken when " + kernel.condition.words;
  for (const std::string& reason : {guard, kernel.reason, schedule_reason}) {
    if (!reason.empty()) description.reason += (description.reason.empty() ? "" : "; ") + reason;
  }
  std::set<std::string_view> seen = {""};
  for (const plan::Stage& stage : kernel.stages) {
    if (stage.schedule && std::ranges::count(description.schedules, stage.schedule.key()) == 0)
      description.schedules.push_back(stage.schedule.key());
    for (const std::string& origin : stage.origins) {
      if (seen.insert(origin).second) description.origins.push_back(origin);
    }
  }
  for (const plan::Copy& copy : work.copies) {
    description.copies.push_back({copy.tensor, copy.bytes, copy.reason});
  }
  return description;
}

/// What only one alternative uses takes no memory in runs that take another.
void empty_unused_workspace(runtime::Program& program, const plan::Plan& plan) {
  std::map<runtime::SlotId, Expr> is_used;
  for (size_t position = 0; position < plan.steps.size(); ++position) {
    const auto* kernel = std::get_if<plan::Kernel>(&plan.steps[position]);
    const Expr runs = kernel != nullptr ? kernel->condition.holds : 1;
    for (const runtime::SlotId slot : slots_of(program.steps[position])) {
      Expr& known = is_used.try_emplace(slot, runs).first->second;
      if (known != runs) known = 1;
    }
  }
  for (const auto& [id, factor] : is_used) {
    runtime::Slot& slot = program.slots[id];
    if (slot.storage == runtime::Storage::workspace && factor != 1) slot.shape.push_back(factor);
  }
}

struct Job {
  const plan::Kernel* kernel;
  const plan::Plan* plan;
  loop::Launch launch;
  std::string text;
  /// The knobs that it asked for, which reach the compilation's own in the order of the jobs.
  std::shared_ptr<plan::Choices> choices;
};

/// In the order in which `Translator` needs them.
void list_jobs(const plan::Plan& plan, std::vector<Job>& jobs) {
  for (const plan::Kernel& kernel : plan.preparation) jobs.push_back({&kernel, &plan});
  for (const plan::Step& step : plan.steps) {
    if (const auto* kernel = std::get_if<plan::Kernel>(&step)) jobs.push_back({kernel, &plan});
    for (const plan::Plan* nested : nested_plans(step)) list_jobs(*nested, jobs);
  }
}

class Translator {
 public:
  Translator(const plan::Plan& plan, const LowerKernel& lower, int threads)
      : lower_(lower), threads_(threads) {
    list_jobs(plan, jobs_);
  }

  runtime::Program translate(const plan::Plan& plan) {
    runtime::Program program;
    for (const plan::Buffer& buffer : plan.buffers) {
      program.slots.push_back(
          {buffer.type, buffer.shape, storage_of(buffer.storage), buffer.name, buffer.constant});
    }
    program.inputs = plan.inputs;
    program.outputs = plan.outputs;
    program.requirements = plan.requirements;
    for (const plan::Donation& donation : plan.donations) {
      program.donations.push_back({donation.input, donation.output});
    }
    program.virtual_tensors = plan.virtual_tensors;
    for (const plan::Kernel& kernel : plan.preparation) {
      program.preparation.push_back(translate(kernel, plan));
    }
    for (const plan::Step& step : plan.steps) program.steps.push_back(translate(step, plan));
    empty_unused_workspace(program, plan);
    return program;
  }

  std::vector<loop::Function> functions() && { return std::move(functions_); }

 private:
  runtime::Step translate(const plan::Step& step, const plan::Plan& plan) {
    const auto nest = [&](const std::shared_ptr<plan::Plan>& nested) {
      return std::make_shared<runtime::Program>(translate(*nested));
    };
    if (const auto* kernel = std::get_if<plan::Kernel>(&step)) return translate(*kernel, plan);
    if (const auto* extent = std::get_if<plan::ReadExtent>(&step)) {
      return runtime::ReadExtent{extent->symbol, extent->buffer, extent->origin};
    }
    if (const auto* branch = std::get_if<plan::Branch>(&step)) {
      return runtime::Branch{nest(branch->then_plan), nest(branch->else_plan), branch->inputs,
                             branch->results};
    }
    const auto& repeat = std::get<plan::Repeat>(step);
    return runtime::Repeat{nest(repeat.body), repeat.carried, repeat.inputs, repeat.results};
  }

  runtime::Launch translate(const plan::Kernel& kernel, const plan::Plan& plan) {
    runtime::poll_for_interruption();
    if (next_ == lowered_) lower_some();
    Job job = std::move(jobs_[next_++]);
    for (const plan::Stage& stage : kernel.stages) stage.schedule.adopt_answers(*job.choices);
    loop::Launch& launch = job.launch;
    const auto [entry, is_new] =
        numbers_.try_emplace(std::move(job.text), static_cast<int>(functions_.size()));
    if (is_new) functions_.push_back(std::move(launch.function));
    std::vector<runtime::SlotId> read_only = launch.buffers;
    for (const plan::Stage& stage : kernel.stages) {
      for (const plan::Store& store : stage.stores) std::erase(read_only, store.buffer);
    }
    return {entry->second,
            std::move(launch.buffers),
            std::move(launch.scalars),
            kernel.condition.holds * launch.tasks,
            launch.scratch_bytes,
            describe(kernel, plan, entry->second, launch.reason),
            std::move(read_only)};
  }

  /// A few at a time, since most turn out to be the same function.
  void lower_some() {
    constexpr size_t kJobsForThread = 32;
    const size_t count = std::min(jobs_.size() - lowered_, kJobsForThread * threads_);
    runtime::share_work(count, threads_, [&](size_t /*thread*/, size_t position) {
      Job& job = jobs_[lowered_ + position];
      job.choices = std::make_shared<plan::Choices>();
      plan::Kernel kernel = *job.kernel;
      for (plan::Stage& stage : kernel.stages)
        stage.schedule = stage.schedule.answering_in(job.choices);
      job.launch = lower_(kernel, *job.plan);
      job.text = to_string(job.launch.function);
    });
    lowered_ += count;
  }

  const LowerKernel& lower_;
  int threads_;
  std::vector<Job> jobs_;
  size_t next_ = 0;
  size_t lowered_ = 0;
  std::vector<loop::Function> functions_;
  std::unordered_map<std::string, int> numbers_;
};

}  // namespace

Lowered lower_plan(const plan::Plan& plan, const LowerKernel& lower, int threads) {
  Translator translator(plan, lower, threads);
  runtime::Program program = translator.translate(plan);
  return {std::move(program), std::move(translator).functions()};
}

}  // namespace sessile::driver
