#include "backend/isa/compiler/offload.h"

#include <algorithm>

#include "backend/isa/compiler/assembly.h"
#include "backend/isa/compiler/select/products.h"
#include "backend/isa/compiler/select/rewriting.h"
#include "base/error.h"

namespace sessile::isa {
namespace {

void check(Offload& offload, Simulator& simulator) {
  Machine machine(simulator.description(), offload.memory_bytes);
  const auto define = [&](int number) {
    const Offload::Slot& slot = offload.slots[number];
    machine.define(*slot.address,
                   element_count(slot.type.shape).offset() * size_of(slot.type.element));
  };
  const Observers observers{
      .computes = false,
      .on_stray_read = [](const std::string& text) { throw InternalError(text); },
      .counts_cycles = true};
  for (Offload::Stage& stage : offload.stages) {
    const auto* program = std::get_if<Program>(&stage.work);
    if (program == nullptr) continue;
    std::ranges::for_each(stage.inputs, define);
    // A kernel need not write the padding of its result, and its readers ignore that.
    for (const int slot : stage.outputs) {
      if (offload.slots[slot].is_rearranged) define(slot);
    }
    try {
      stage.counts = simulator.run(*program, machine, observers);
    } catch (const Error& error) {
      fail("the compiler could not meet the description: {}", error.what());
    }
  }
}

/// More than a loop's counter.
bool has_programs(const Offload& offload) {
  return std::ranges::any_of(offload.stages, [&](const Offload::Stage& stage) {
    const auto is_tensor = [&](int slot) {
      return element_count(offload.slots[slot].type.shape) != 1;
    };
    return std::holds_alternative<Offload::Control>(stage.work) ||
           (std::holds_alternative<Program>(stage.work) &&
            (std::ranges::any_of(stage.outputs, is_tensor) ||
             std::ranges::any_of(stage.inputs, is_tensor)));
  });
}

class Compiler {
 public:
  Compiler(const Repertoire& repertoire, Simulator& simulator, int64_t budget,
           const Progress& progress)
      : repertoire_(repertoire), simulator_(simulator), budget_(budget), progress_(progress) {}

  Offload compile(const graph::Graph& source, int64_t first_address) const {
    const graph::Graph graph = apply_identities(
        expose_products(apply_approximations(source, repertoire_.description().approximations),
                        repertoire_),
        repertoire_);
    const Terms terms(graph);
    std::vector<Assignment> assignments = partition(terms, repertoire_, budget_, progress_);
    Controls controls;
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (!assignments[id].is_needed || assignments[id].is_dynamic || has_effect(graph[id]))
        continue;
      Offload::Control control = compile_bodies(graph[id], first_address);
      if (std::ranges::none_of(control.bodies, has_programs)) continue;
      first_address = control.bodies.back().memory_bytes;
      controls[id] = std::move(control);
    }
    Offload result =
        assemble(terms, repertoire_, std::move(assignments), std::move(controls), first_address);
    check(result, simulator_);
    return result;
  }

 private:
  Offload::Control compile_bodies(const graph::Node& node, int64_t first_address) const {
    Offload::Control control;
    std::vector<const graph::Graph*> bodies;
    if (const auto* loop = node.as<graph::While>()) {
      control = {{}, loop->carried, loop->results};
      bodies = {loop->body.get()};
    } else if (const auto* branch = node.as<graph::If>()) {
      control.results = branch->results;
      bodies = {branch->then_graph.get(), branch->else_graph.get()};
    }
    const auto is_fixed = [](const graph::TensorType& type) {
      return ops::fixed_sizes(type.shape).has_value();
    };
    if (!std::ranges::all_of(control.results, is_fixed)) return {};
    for (const graph::Graph* body : bodies) {
      if (!std::ranges::all_of(body->parameters(),
                               [&](NodeId id) { return is_fixed((*body)[id].type); }))
        return {};
      first_address = control.bodies.emplace_back(compile(*body, first_address)).memory_bytes;
    }
    return control;
  }

  const Repertoire& repertoire_;
  Simulator& simulator_;
  int64_t budget_;
  const Progress& progress_;
};

}  // namespace

Offload offload(const graph::Graph& graph, const Repertoire& repertoire, Simulator& simulator,
                int64_t budget, const Progress& progress) {
  return Compiler(repertoire, simulator, budget, progress).compile(graph, 0);
}

}  // namespace sessile::isa
