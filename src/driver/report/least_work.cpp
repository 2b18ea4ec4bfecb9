#include "driver/report/least_work.h"

#include <algorithm>
#include <map>

#include "graph/typical_sizes.h"
#include "plan/analysis/access.h"
#include "plan/ir/plan.h"

namespace sessile::driver {

namespace {

/// The plan cannot say, as it may use a cheaper algorithm, or compute some elements twice.
Expr direct_flops(const graph::Graph& graph) {
  std::vector<bool> varies(graph.size());
  for (graph::NodeId id = 0; id < graph.size(); ++id) {
    varies[id] =
        graph[id].as<graph::Parameter>() != nullptr ||
        std::ranges::any_of(graph[id].inputs, [&](graph::NodeId input) { return varies[input]; });
  }
  std::vector<bool> is_needed(graph.size());
  for (const graph::Output& output : graph.outputs()) is_needed[output.node] = true;
  Expr flops;
  for (graph::NodeId id = graph.size(); id-- > 0;) {
    if (!is_needed[id] || !varies[id]) continue;
    for (graph::NodeId input : graph[id].inputs) is_needed[input] = true;
    const auto* reduce = graph[id].as<graph::Reduce>();
    if (reduce == nullptr || reduce->operation != Operation::add) continue;
    const graph::Node& terms = graph[graph[id].inputs[0]];
    const auto* map = terms.as<graph::Map>();
    if (map != nullptr && map->operation == Operation::multiply)
      flops = flops + element_count(terms.type.shape) * 2;
  }
  return flops;
}

Expr unavoidable_bytes(const plan::Plan& plan) {
  std::map<plan::BufferId, Expr> touched;
  for (const plan::Step& step : plan.steps) {
    const auto* kernel = std::get_if<plan::Kernel>(&step);
    if (kernel == nullptr) continue;
    for (const plan::Stage& stage : kernel->stages) {
      std::vector<Expr> variables = all_variables(stage);
      std::ranges::copy(outer_variables(*kernel, stage), std::back_inserter(variables));
      const auto touch = [&](plan::BufferId buffer, const Expr& position) {
        const plan::Storage storage = plan.buffers[buffer].storage;
        if (storage == plan::Storage::workspace || storage == plan::Storage::local) return;
        Expr count = 1;
        for (const Expr& variable : variables) {
          if (depends_on(position, variable)) count = count * extent_of(variable);
        }
        touched[buffer] = touched[buffer] + count * kernel->condition.holds;
      };
      for (const plan::Store& store : stage.stores) touch(store.buffer, store.coordinates[0]);
      for (const plan::Scalar& load : plan::loads_of(roots_of(stage)))
        touch(load->buffer, load->indices[0]);
    }
  }
  Expr bytes;
  for (const auto& [id, count] : touched) {
    const plan::Buffer& buffer = plan.buffers[id];
    bytes = bytes + minimum(count, element_count(buffer.shape)) * size_of(buffer.type);
  }
  return bytes;
}

}  // namespace

LeastWork least_work(const graph::Graph& graph, const plan::Plan& plan) {
  // Before the first run, a report takes the typical sizes that the plan has.
  const std::map<int, Expr> symbols = graph::enlarged_symbols(graph);
  const Expr flops = replace(direct_flops(graph), [&](const AtomNode& atom) {
    const bool is_enlarged = atom.kind == AtomKind::symbol && symbols.contains(atom.number);
    return is_enlarged ? std::optional(symbols.at(atom.number)) : std::nullopt;
  });
  return {flops, unavoidable_bytes(plan)};
}

}  // namespace sessile::driver
