#include "driver/offload/accelerator.h"

#include <algorithm>
#include <cstring>

#include "driver/pipeline.h"
#include "runtime/calls.h"
#include "runtime/host/linker.h"

namespace sessile::driver {
namespace {

/// Calls a program's kernels on one thread, with none of an executor's bookkeeping, which would
/// take longer than an instruction does.
class DirectKernel {
 public:
  explicit DirectKernel(CpuProgram compiled)
      : program_(std::move(compiled.program)), kernels_(runtime::link_objects(compiled.objects)) {
    for (const runtime::Slot& slot : program_.slots) {
      const bool is_held = slot.storage != runtime::Storage::unused;
      memory_.push_back(runtime::allocate_on_host(is_held ? bytes_of(slot, {}) : 0));
      if (slot.storage == runtime::Storage::constant && slot.constant.bytes() > 0)
        std::memcpy(memory_.back().get(), slot.constant.data.get(), slot.constant.bytes());
    }
    for (const runtime::SlotId output : program_.outputs) outputs_.push_back(memory_[output].get());
    for (const runtime::Launch& launch : program_.preparation) run(bind(launch));
    for (const runtime::Step& step : program_.steps)
      launches_.push_back(bind(std::get<runtime::Launch>(step)));
  }

  std::byte* const* operator()(std::byte* const* inputs) {
    for (Bound& bound : launches_) {
      for (const auto& [buffer, input] : bound.inputs) bound.call.buffers[buffer] = inputs[input];
      run(bound);
    }
    return outputs_.data();
  }

 private:
  struct Bound {
    const runtime::Launch* launch = nullptr;
    runtime::Call call;
    runtime::Memory scratch;
    /// Positions among the call's buffers and among the program's inputs.
    std::vector<std::pair<size_t, size_t>> inputs;
  };

  Bound bind(const runtime::Launch& launch) const {
    Bound bound{&launch, make_call(launch)};
    bound.scratch = runtime::allocate_on_host(bound.call.scratch_bytes);
    const std::vector<runtime::SlotId>& inputs = program_.inputs;
    for (size_t position = 0; position < launch.slots.size(); ++position) {
      bound.call.buffers[position] = memory_[launch.slots[position]].get();
      const auto input = std::ranges::find(inputs, launch.slots[position]);
      if (input != inputs.end()) bound.inputs.emplace_back(position, input - inputs.begin());
    }
    return bound;
  }

  void run(const Bound& bound) const {
    const runtime::Call& call = bound.call;
    runtime::FaultRecord fault;
    for (int64_t task = 0; task < call.tasks; ++task) {
      kernels_.functions[call.kernel](call.buffers.data(), call.scalars.data(), task,
                                      bound.scratch.get(), &fault);
    }
    if (fault.is_raised != 0) raise_fault({0, fault.index, fault.extent}, *bound.launch);
  }

  runtime::Program program_;
  runtime::HostKernels kernels_;
  std::vector<runtime::Memory> memory_;
  std::vector<Bound> launches_;
  std::vector<std::byte*> outputs_;
};

/// For semantics with branches or loops, which need the executor.
isa::Kernel executed(const graph::Graph& graph, const Options& options) {
  std::vector<Tensor> tensors;
  for (const graph::NodeId id : graph.parameters()) {
    Tensor& tensor = tensors.emplace_back(Tensor{graph[id].type.element});
    for (const Expr& size : graph[id].type.shape) tensor.shape.push_back(size.offset());
  }
  return [model = Model(graph, options), tensors, results = std::vector<Tensor>(),
          outputs = std::vector<std::byte*>()](std::byte* const* inputs) mutable {
    for (Tensor& tensor : tensors) tensor.data = {std::shared_ptr<std::byte>(), *inputs++};
    results = model.run(tensors);
    outputs.clear();
    for (const Tensor& result : results) outputs.push_back(result.data.get());
    return outputs.data();
  };
}

isa::Kernel compile_semantics(const graph::Graph& graph, const std::string& cache_directory) {
  const Options options{.threads = 1, .cache_directory = cache_directory};
  CpuProgram compiled = translate_to_cpu(graph, options);
  const auto is_launch = [](const runtime::Step& step) {
    return std::holds_alternative<runtime::Launch>(step);
  };
  if (!std::ranges::all_of(compiled.program.steps, is_launch)) return executed(graph, options);
  return [kernel = std::make_shared<DirectKernel>(std::move(compiled))](std::byte* const* inputs) {
    return (*kernel)(inputs);
  };
}

}  // namespace

Accelerator::Accelerator(const isa::Source& source, int64_t search_budget,
                         const std::string& cache_directory)
    : simulator_(
          std::make_shared<isa::Description>(source),
          [=](const graph::Graph& graph) { return compile_semantics(graph, cache_directory); }),
      search_budget_(search_budget) {}

const isa::Repertoire& Accelerator::repertoire() {
  if (!repertoire_) repertoire_.emplace(description());
  return *repertoire_;
}

std::map<std::string, std::string> Accelerator::unused_instructions() {
  const std::scoped_lock lock(mutex_);
  return repertoire().unused();
}

void Accelerator::remember(const std::shared_ptr<const OffloadedModel>& model) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(models_, [](const auto& each) { return each.expired(); });
  models_.push_back(model);
}

std::vector<std::shared_ptr<const OffloadedModel>> Accelerator::models() {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<const OffloadedModel>> all;
  for (const auto& each : models_) {
    if (auto model = each.lock()) all.push_back(std::move(model));
  }
  return all;
}

isa::Offload Accelerator::offload(const graph::Graph& graph) {
  const std::scoped_lock lock(mutex_);
  return isa::offload(graph, repertoire(), simulator_, search_budget_,
                      [&](double share) { progress_ = share; });
}

}  // namespace sessile::driver
