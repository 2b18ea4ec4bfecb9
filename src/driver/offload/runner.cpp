#include "driver/offload/runner.h"

#include <cstring>
#include <utility>

#include "base/error.h"
#include "ops/value.h"
#include "runtime/interruption.h"

namespace sessile::driver {
namespace {

Tensor in_memory(const isa::Machine& machine, const isa::Offload::Slot& slot) {
  return machine.read(*slot.address, slot.type.element, *ops::fixed_sizes(slot.type.shape));
}

void load_constants(isa::Offload& offload, isa::Machine& machine, const Options& options) {
  const std::vector<int>& prepared = offload.preparation.outputs;
  if (!prepared.empty()) {
    const auto values = Model(std::get<graph::Graph>(offload.preparation.work), options).run({});
    for (size_t position = 0; position < prepared.size(); ++position)
      offload.slots[prepared[position]].value = values[position];
  }
  offload.preparation = {};
  for (isa::Offload::Slot& slot : offload.slots) {
    if (!slot.is_constant) continue;
    if (slot.address) machine.write(*slot.address, slot.value);
    slot.value = slot.address ? in_memory(machine, slot) : slot.value.copy();
  }
}

bool holds(const Tensor& condition) { return condition.get(0).bits != 0; }

std::vector<Tensor> steer(const isa::Offload::Control& control, std::vector<Runner>& bodies,
                          std::vector<Tensor> arguments, isa::Simulator& simulator) {
  const Tensor first = arguments[0];
  arguments.erase(arguments.begin());
  if (bodies.size() == 2) return bodies[holds(first) ? 0 : 1].run(arguments, simulator);
  std::vector<Tensor> results;
  for (const graph::TensorType& type : control.results)
    results.push_back(Tensor::zeros(type.element, *ops::fixed_sizes(type.shape)));
  bool goes_on = holds(arguments[0]);
  for (int64_t trip = 0; goes_on && trip < first.get(0).as_integer(); ++trip) {
    runtime::poll_for_interruption();
    arguments[0] = Tensor::scalar(Literal::from_integer(ElementType::int64, trip));
    const std::vector<Tensor> next = bodies[0].run(arguments, simulator);
    goes_on = holds(next[0]);
    std::copy_n(next.begin() + 1, control.carried, arguments.begin() + 1);
    for (size_t stack = control.carried; stack < results.size(); ++stack) {
      const Tensor& row = next[stack + 1];
      ensure(trip < results[stack].shape[0], "a loop makes more trips than its stack holds");
      if (row.bytes() > 0)
        std::memcpy(results[stack].data.get() + trip * row.bytes(), row.data.get(), row.bytes());
    }
  }
  for (int position = 0; position < control.carried; ++position)
    results[position] = arguments[position + 1].copy();
  return results;
}

}  // namespace

Runner::Runner(isa::Offload& offload, isa::Machine& machine, const Options& options)
    : offload_(&offload), machine_(&machine) {
  load_constants(offload, machine, options);
  for (isa::Offload::Stage& stage : offload.stages) {
    std::optional<Model>& model = models_.emplace_back();
    std::vector<Runner>& bodies = bodies_.emplace_back();
    if (auto* graph = std::get_if<graph::Graph>(&stage.work))
      model.emplace(std::exchange(*graph, {}), options);
    if (auto* control = std::get_if<isa::Offload::Control>(&stage.work)) {
      for (isa::Offload& body : control->bodies) bodies.emplace_back(body, machine, options);
    }
  }
}

void Runner::reset_runs() {
  runs_ = 0;
  for (std::vector<Runner>& bodies : bodies_) std::ranges::for_each(bodies, &Runner::reset_runs);
}

std::vector<Runner::Work> Runner::works() const {
  std::vector<Work> all;
  for (size_t number = 0; number < models_.size(); ++number) {
    if (bodies_[number].empty())
      all.push_back({offload_->stages[number], *offload_, models_[number], runs_});
    for (const Runner& body : bodies_[number])
      std::ranges::copy(body.works(), std::back_inserter(all));
  }
  return all;
}

std::vector<Tensor> Runner::run(const std::vector<Tensor>& inputs, isa::Simulator& simulator) {
  ++runs_;
  const std::vector<isa::Offload::Slot>& slots = offload_->slots;
  std::vector<Tensor> values;
  for (const isa::Offload::Slot& slot : slots) values.push_back(slot.value);
  // What the host has made for this run alone can be given away.
  std::vector<bool> is_fresh(values.size());
  const auto define = [&](int slot, Tensor value) {
    if (slots[slot].address) machine_->write(*slots[slot].address, value);
    values[slot] = std::move(value);
  };
  for (size_t position = 0; position < inputs.size(); ++position)
    define(offload_->inputs[position], inputs[position]);
  for (size_t number = 0; number < offload_->stages.size(); ++number) {
    const isa::Offload::Stage& stage = offload_->stages[number];
    if (const auto* program = std::get_if<isa::Program>(&stage.work)) {
      simulator.run(*program, *machine_);
      for (const int slot : stage.outputs) values[slot] = in_memory(*machine_, slots[slot]);
      continue;
    }
    std::vector<Tensor> arguments;
    for (const int slot : stage.inputs) arguments.push_back(values[slot]);
    const std::optional<Model>& model = models_[number];
    std::vector<Tensor> results = model ? model->run(arguments)
                                        : steer(std::get<isa::Offload::Control>(stage.work),
                                                bodies_[number], arguments, simulator);
    for (size_t position = 0; position < results.size(); ++position) {
      if (stage.outputs[position] < 0) continue;
      define(stage.outputs[position], std::move(results[position]));
      is_fresh[stage.outputs[position]] = true;
    }
  }
  std::vector<Tensor> outputs;
  for (const int slot : offload_->outputs) {
    outputs.push_back(is_fresh[slot] ? values[slot] : values[slot].copy());
    is_fresh[slot] = false;
  }
  return outputs;
}

}  // namespace sessile::driver
