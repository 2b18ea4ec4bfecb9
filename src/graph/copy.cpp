#include "graph/copy.h"

#include <algorithm>

#include "base/error.h"

namespace sessile::graph {

std::vector<NodeId> copy_into(Graph& target, const Graph& source,
                              const std::vector<NodeId>& arguments) {
  std::vector<NodeId> copies(source.size(), -1);
  for (size_t position = 0; position < arguments.size(); ++position) {
    const NodeId parameter = source.parameters().at(position);
    ensure(target[arguments[position]].type == source[parameter].type,
           "an argument does not have the type of its parameter");
    copies[parameter] = arguments[position];
  }
  for (NodeId id = 0; id < source.size(); ++id) {
    if (copies[id] >= 0) continue;
    Node node = source[id];
    for (NodeId& input : node.inputs) input = copies[input];
    copies[id] = target.add(std::move(node));
    if (source.is_moved(id)) target.mark_moved(copies[id]);
  }
  for (const auto& [condition, message] : source.requirements()) target.require(condition, message);
  return copies;
}

Graph with_constants(const Graph& source, const std::map<std::string, Tensor>& values) {
  Graph result;
  std::vector<NodeId> arguments;
  for (const NodeId parameter : source.parameters()) {
    const std::string& name = source[parameter].as<Parameter>()->name;
    const auto value = values.find(name);
    arguments.push_back(value == values.end() ? result.parameter(name, source[parameter].type)
                                              : result.constant(value->second));
  }
  const std::vector<NodeId> copies = copy_into(result, source, arguments);
  for (const auto& [name, node] : source.outputs()) result.output(name, copies[node]);
  return result;
}

int count_symbols(const Graph& graph) {
  int count = 0;
  const auto note = [&](const Expr& size) {
    const AtomNode* atom = size.atom();
    if (atom != nullptr && atom->kind == AtomKind::symbol)
      count = std::max(count, atom->number + 1);
  };
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    std::ranges::for_each(node.type.shape, note);
    if (const auto* extent = node.as<Extent>()) note(extent->symbol);
    if (const auto* loop = node.as<While>()) count = std::max(count, count_symbols(*loop->body));
    if (const auto* branch = node.as<If>()) {
      count =
          std::max({count, count_symbols(*branch->then_graph), count_symbols(*branch->else_graph)});
    }
  }
  return count;
}

}  // namespace sessile::graph
