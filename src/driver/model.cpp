#include "driver/model.h"

#include "base/error.h"
#include "driver/offload/model.h"
#include "driver/pipeline.h"
#include "driver/report/report.h"
#include "graph/files.h"

namespace sessile::driver {

struct Model::State {
  /// One of these two is set.
  Compiled compiled;
  std::shared_ptr<OffloadedModel> offloaded;
  std::vector<Port> inputs;
  std::vector<Port> outputs;
};

Model::Model(const graph::Graph& graph, const Options& options)
    : state_(std::make_shared<State>()) {
  graph::files_of(graph).guard([&] {
    if (options.accelerator) {
      state_->offloaded = std::make_shared<OffloadedModel>(graph, options);
      options.accelerator->remember(state_->offloaded);
    } else {
      state_->compiled = compile(graph, options);
    }
  });
  for (graph::NodeId node : graph.parameters()) {
    state_->inputs.push_back({graph[node].as<graph::Parameter>()->name, graph[node].type});
  }
  for (const graph::Output& output : graph.outputs()) {
    state_->outputs.push_back({output.name, graph[output.node].type});
  }
}

Model::Model(Compiled compiled) : state_(new State{std::move(compiled)}) {
  const runtime::Program& program = state_->compiled.executor->program();
  const auto port = [&](runtime::SlotId id) {
    return Port{program.slots[id].name, {program.slots[id].type, program.slots[id].shape}};
  };
  for (const runtime::SlotId id : program.inputs) state_->inputs.push_back(port(id));
  for (const runtime::SlotId id : program.outputs) state_->outputs.push_back(port(id));
  for (const runtime::Extension& extension : program.extensions)
    state_->outputs[extension.output].type.shape[extension.axis] = extension.length;
}

const std::vector<Port>& Model::inputs() const { return state_->inputs; }

const std::vector<Port>& Model::outputs() const { return state_->outputs; }

std::vector<int> Model::donors() const {
  if (state_->offloaded) return std::vector(state_->outputs.size(), -1);
  const runtime::Program& program = state_->compiled.executor->program();
  std::vector<int> donors;
  for (runtime::SlotId output : program.outputs) donors.push_back(donor_of(program, output));
  return donors;
}

std::vector<Tensor> Model::run(const std::vector<Tensor>& inputs, runtime::Lengths* lengths,
                               std::span<const Tensor> destinations) const {
  return state_->offloaded ? state_->offloaded->run(inputs)
                           : state_->compiled.executor->run(inputs, nullptr, lengths, destinations);
}

std::span<const runtime::Extension> Model::extensions() const {
  if (state_->offloaded) return {};
  return state_->compiled.executor->program().extensions;
}

std::vector<Tensor> Model::run_on_device(const std::vector<Tensor>& inputs,
                                         const runtime::Resident& resident,
                                         runtime::Lengths* lengths) const {
  if (state_->offloaded) fail("an accelerator's inputs must be in the host's memory");
  return state_->compiled.executor->run(inputs, &resident, lengths);
}

std::shared_ptr<runtime::Courier> Model::courier() const {
  return state_->offloaded ? nullptr : state_->compiled.executor->courier();
}

void Model::synchronize() const {
  if (!state_->offloaded) state_->compiled.executor->synchronize();
}

std::vector<double> Model::profile(const std::vector<Tensor>& inputs) const {
  if (state_->offloaded)
    fail("a simulated accelerator cannot be timed: see its cost in the report");
  return driver::profile(state_->compiled, inputs);
}

const plan::Knobs& Model::knobs() const { return state_->compiled.statistics.choices->asked; }

std::string Model::report() const {
  return state_->offloaded ? state_->offloaded->report() : make_report(state_->compiled);
}

bool Model::is_offloaded() const { return state_->offloaded != nullptr; }

const OffloadedModel& Model::offloaded() const {
  if (!state_->offloaded) fail("expected a model that was compiled for an accelerator");
  return *state_->offloaded;
}

}  // namespace sessile::driver
