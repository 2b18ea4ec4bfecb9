#include "driver/offload/model.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/error.h"
#include "graph/copy.h"
#include "graph/files.h"
#include "ops/value.h"
#include "runtime/symbols.h"

namespace sessile::driver {
namespace {

constexpr size_t kMostInstances = 16;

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

}  // namespace

OffloadedModel::OffloadedModel(const graph::Graph& graph, Options options)
    : accelerator_(std::move(options.accelerator)),
      host_options_(std::move(options)),
      graph_(graph) {
  host_options_.donated.clear();
  host_options_.successors.clear();
  host_options_.observer = nullptr;
  for (const graph::NodeId id : graph.parameters()) {
    const graph::TensorType& type = graph[id].type;
    signature_.inputs.push_back(static_cast<int>(signature_.slots.size()));
    signature_.slots.push_back({type.element, type.shape, runtime::Storage::input,
                                graph[id].as<graph::Parameter>()->name});
    for (const Expr& size : type.shape) {
      if (const AtomNode* symbol = runtime::as_symbol(size))
        typical_sizes_[symbol->number] = estimate(size);
    }
  }
  signature_.requirements = graph.requirements();
  accelerator_->unused_instructions();
  if (!typical_sizes_.empty()) return;
  instance_for({});
  graph_ = {};
}

std::shared_ptr<OffloadedModel::Instance> OffloadedModel::instance_for(const Sizes& sizes) const {
  const auto found = std::ranges::find(instances_, sizes, &decltype(instances_)::value_type::first);
  if (found != instances_.end()) {
    instances_.splice(instances_.begin(), instances_, found);
    return found->second;
  }
  const auto start = std::chrono::steady_clock::now();
  const FileWatch files = graph::files_of(graph_);
  files.check();
  auto instance = std::make_shared<Instance>(Instance{accelerator_->offload(
      sizes.empty() ? graph_ : with_sizes(graph_, {sizes.begin(), sizes.end()}))});
  instance->machine = std::make_unique<isa::Machine>(description(), instance->offload.memory_bytes);
  load_constants(instance->offload, *instance->machine, host_options_);
  for (isa::Offload::Stage& stage : instance->offload.stages) {
    std::optional<Model>& model = instance->host_models.emplace_back();
    if (auto* graph = std::get_if<graph::Graph>(&stage.work))
      model.emplace(std::exchange(*graph, {}), host_options_);
  }
  files.check();
  instance->compile_seconds =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  if (instances_.size() == kMostInstances) instances_.pop_back();
  return instances_.emplace_front(sizes, instance).second;
}

std::shared_ptr<const OffloadedModel::Instance> OffloadedModel::latest() const {
  const std::scoped_lock lock(mutex_);
  return instances_.empty() ? instance_for(typical_sizes_) : instances_.front().second;
}

std::vector<Tensor> OffloadedModel::run(const std::vector<Tensor>& inputs) const {
  if (inputs.size() != signature_.inputs.size())
    fail("expected {} inputs, found {}", signature_.inputs.size(), inputs.size());
  runtime::Symbols symbols(graph::count_symbols(graph_));
  symbols.match(signature_, signature_.inputs, inputs, "input");
  Sizes sizes = typical_sizes_;
  for (auto& [number, size] : sizes) size = symbols.values()[number];
  for (const Requirement& requirement : signature_.requirements) {
    if (!sizes.empty()) symbols.check(requirement);
  }

  const std::scoped_lock lock(mutex_);
  const auto& [offload, host_models, machine, seconds] = *instance_for(sizes);
  std::vector<Tensor> values;
  for (const isa::Offload::Slot& slot : offload.slots) values.push_back(slot.value);
  // What the host has made for this run alone can be given away.
  std::vector<bool> is_fresh(values.size());
  const auto define = [&, &slots = offload.slots, &memory = *machine](int slot, Tensor value) {
    if (slots[slot].address) memory.write(*slots[slot].address, value);
    values[slot] = std::move(value);
  };
  for (size_t position = 0; position < inputs.size(); ++position)
    define(offload.inputs[position], inputs[position]);
  for (size_t number = 0; number < offload.stages.size(); ++number) {
    const isa::Offload::Stage& stage = offload.stages[number];
    if (const auto* program = std::get_if<isa::Program>(&stage.work)) {
      accelerator_->simulator().run(*program, *machine);
      for (const int slot : stage.outputs) values[slot] = in_memory(*machine, offload.slots[slot]);
      continue;
    }
    std::vector<Tensor> arguments;
    for (const int slot : stage.inputs) arguments.push_back(values[slot]);
    std::vector<Tensor> results = host_models[number]->run(arguments);
    for (size_t position = 0; position < results.size(); ++position) {
      define(stage.outputs[position], std::move(results[position]));
      is_fresh[stage.outputs[position]] = true;
    }
  }
  std::vector<Tensor> outputs;
  for (const int slot : offload.outputs) {
    outputs.push_back(is_fresh[slot] ? values[slot] : values[slot].copy());
    is_fresh[slot] = false;
  }
  return outputs;
}

}  // namespace sessile::driver
