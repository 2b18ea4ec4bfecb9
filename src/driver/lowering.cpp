#include "driver/lowering.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/error.h"
#include "plan/analysis/contraction.h"
#include "plan/planner.h"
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
  description.reason = kernel.reason;
  if (!schedule_reason.empty())
    description.reason += (kernel.reason.empty() ? "" : "; ") + schedule_reason;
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

class Translator {
 public:
  explicit Translator(const LowerKernel& lower) : lower_(lower) {}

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
    loop::Launch launch = lower_(kernel, plan);
    const auto [entry, is_new] =
        numbers_.try_emplace(to_string(launch.function), static_cast<int>(functions_.size()));
    if (is_new) functions_.push_back(std::move(launch.function));
    return {entry->second,
            std::move(launch.buffers),
            std::move(launch.scalars),
            launch.tasks,
            launch.scratch_bytes,
            describe(kernel, plan, entry->second, launch.reason)};
  }

  const LowerKernel& lower_;
  std::vector<loop::Function> functions_;
  std::unordered_map<std::string, int> numbers_;
};

}  // namespace

Lowered lower_plan(const plan::Plan& plan, const LowerKernel& lower) {
  Translator translator(lower);
  runtime::Program program = translator.translate(plan);
  return {std::move(program), std::move(translator).functions()};
}

}  // namespace sessile::driver
