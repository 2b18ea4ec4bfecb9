#include "graph/last_position.h"

#include "base/error.h"
#include "graph/copy.h"

namespace sessile::graph {
namespace {

/// The longest chain of maps that an output's last operators have, such as a bias and a cap.
constexpr int kDeepest = 8;

NodeId last_of(Graph& graph, NodeId id, int axis, int depth) {
  Node node = graph[id];
  const Expr last = node.type.shape[axis] - 1;
  node.type.shape[axis] = 1;
  if ((node.as<Map>() != nullptr || node.as<Reduce>() != nullptr) && depth < kDeepest) {
    for (NodeId& input : node.inputs) input = last_of(graph, input, axis, depth + 1);
    return graph.add(std::move(node));
  }
  Coordinates place = axis_variables(node.type.shape);
  place[axis] = last;
  return graph.view(node.type.shape, {{{}, 0, place}}, {id});
}

}  // namespace

Graph with_last_position(const Graph& source, int output, int axis) {
  Graph result;
  std::vector<NodeId> arguments;
  for (const NodeId id : source.parameters())
    arguments.push_back(result.parameter(source[id].as<Parameter>()->name, source[id].type));
  const std::vector<NodeId> copies = copy_into(result, source, arguments);
  for (int position = 0; position < std::ssize(source.outputs()); ++position) {
    const auto& [name, node] = source.outputs()[position];
    if (position == output)
      result.require(source[node].type.shape.at(axis) - 1,
                     fmt::format("output '{}' is empty", name));
    result.output(name, position == output ? last_of(result, copies[node], axis, 0) : copies[node]);
  }
  return result;
}

}  // namespace sessile::graph
