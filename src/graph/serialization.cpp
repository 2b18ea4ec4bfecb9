#include "graph/serialization.h"

// These are the section "graph 1" of a saved model. A new primitive goes last in `Primitive`, and a
// new field needs a new section with a migration.

namespace sessile::graph {

using runtime::Archive;

void transfer(Archive& archive, TensorType& type) { archive(type.element, type.shape); }
void transfer(Archive& archive, Parameter& parameter) { archive(parameter.name); }
void transfer(Archive& archive, Constant& constant) { archive(constant.value); }
void transfer(Archive& archive, Index& index) { archive(index.value); }
void transfer(Archive& archive, View& view) { archive(view.map); }
void transfer(Archive& archive, Map& map) { archive(map.operation); }
void transfer(Archive& archive, Scan& scan) { archive(scan.operation); }
void transfer(Archive& archive, Extent& extent) { archive(extent.symbol); }
void transfer(Archive& archive, Result& result) { archive(result.position); }
void transfer(Archive& archive, While& loop) { archive(loop.body, loop.carried, loop.results); }

void transfer(Archive& archive, Reduce& reduce) {
  archive(reduce.operation, reduce.count);
  // Version 1 has only the ties, which are the low bits.
  constexpr int kTies = static_cast<int>(Ties::none) + 1;
  int flags = static_cast<int>(reduce.ties) + (reduce.may_round ? kTies : 0);
  archive.choice(flags, int64_t{2} * kTies);
  if (!archive.is_reading()) return;
  reduce.ties = static_cast<Ties>(flags % kTies);
  reduce.may_round = flags >= kTies;
}

void transfer(Archive& archive, Scatter& scatter) {
  archive(scatter.coordinates, scatter.combiner, scatter.is_masked);
}

void transfer(Archive& archive, If& branch) {
  archive(branch.then_graph, branch.else_graph, branch.results);
}

void transfer(Archive& archive, Output& output) { archive(output.name, output.node); }

void transfer(Archive& archive, Graph& graph) {
  int count = graph.size();
  archive(count);
  std::vector<NodeId> ids;
  const auto renumber = [&](NodeId& id) {
    Archive::expect(id >= 0 && id < std::ssize(ids));
    id = ids[id];
  };
  for (NodeId id = 0; id < count; ++id) {
    Node node = archive.is_reading() ? Node() : graph[id];
    bool is_moved = graph.is_moved(id);
    archive(node.primitive, node.inputs, node.type, node.origin, is_moved);
    if (!archive.is_reading()) continue;
    for (NodeId& input : node.inputs) renumber(input);
    const auto* parameter = node.as<Parameter>();
    ids.push_back(parameter != nullptr ? graph.parameter(parameter->name, node.type)
                                       : graph.add(std::move(node)));
    if (is_moved) graph.mark_moved(ids.back());
  }
  std::vector<Output> outputs = graph.outputs();
  std::vector<Requirement> requirements = graph.requirements();
  archive(outputs, requirements);
  if (!archive.is_reading()) return;
  for (auto& [name, node] : outputs) {
    renumber(node);
    graph.output(name, node);
  }
  for (const auto& [condition, message] : requirements) graph.require(condition, message);
}

}  // namespace sessile::graph
