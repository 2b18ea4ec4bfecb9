#include "driver/offload/model.h"

#include <algorithm>
#include <chrono>

#include "base/error.h"
#include "graph/copy.h"
#include "graph/files.h"
#include "runtime/symbols.h"

namespace sessile::driver {
namespace {

constexpr size_t kMostInstances = 16;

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
  instance->runner.emplace(instance->offload, *instance->machine, host_options_);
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
  Instance& instance = *instance_for(sizes);
  instance.runner->reset_runs();
  return instance.runner->run(inputs, accelerator_->simulator());
}

}  // namespace sessile::driver
