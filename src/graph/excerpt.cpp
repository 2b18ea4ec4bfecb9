#include "graph/excerpt.h"

#include <fmt/format.h>

#include <algorithm>

namespace sessile::graph {
namespace {

/// Whether each node may be an input or an output of an excerpt.
std::vector<bool> find_stored(const Graph& graph) {
  const auto size = [&](NodeId id) { return estimate(element_count(graph[id].type.shape)); };
  std::vector<bool> is_stored(graph.size());
  for (const Output& output : graph.outputs()) is_stored[output.node] = true;
  int64_t largest = 0;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.as<Reduce>() || node.as<Scan>() || node.as<Scatter>() || node.as<Result>())
      is_stored[id] = true;
    if (is_stored[id] || node.as<Parameter>()) largest = std::max(largest, size(id));
  }
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].as<Map>() && size(id) <= largest) is_stored[id] = true;
    if (graph[id].as<Parameter>()) is_stored[id] = false;
  }
  return is_stored;
}

/// Adds what the marked nodes read, but does not go behind stored ones that lie before `begin`.
void mark_inputs(const Graph& graph, const std::vector<bool>& is_stored, NodeId begin, NodeId end,
                 std::vector<bool>& is_marked) {
  for (NodeId id = end - 1; id >= 0; --id) {
    // Nothing names the node that defines a symbol.
    if (graph[id].as<Extent>()) is_marked[id] = true;
    if (!is_marked[id] || (id < begin && is_stored[id])) continue;
    for (const NodeId input : graph[id].inputs) is_marked[input] = true;
  }
}

}  // namespace

Graph excerpt(const Graph& source, NodeId begin, NodeId end) {
  const std::vector<bool> is_stored = find_stored(source);
  std::vector<bool> is_output(source.size());
  for (const Output& output : source.outputs()) is_output[output.node] = true;
  mark_inputs(source, is_stored, end, source.size(), is_output);
  for (NodeId id = 0; id < source.size(); ++id)
    is_output[id] = is_output[id] && is_stored[id] && id >= begin && id < end;
  std::vector<bool> is_kept = is_output;
  mark_inputs(source, is_stored, begin, end, is_kept);

  const auto name = [](NodeId id) { return fmt::format("node{}", id); };
  Graph result;
  std::vector<NodeId> copies(source.size(), -1);
  for (const NodeId id : source.parameters()) {
    if (is_kept[id] || !std::ranges::all_of(source[id].type.shape, [](const Expr& size) {
          return size.constant().has_value();
        }))
      copies[id] = result.parameter(source[id].as<Parameter>()->name, source[id].type);
  }
  for (NodeId id = 0; id < end; ++id) {
    if (!is_kept[id] || copies[id] >= 0) continue;
    Node node = source[id];
    for (NodeId& input : node.inputs) input = copies[input];
    copies[id] = id < begin && is_stored[id] ? result.parameter(name(id), node.type)
                                             : result.add(std::move(node));
    if (is_output[id]) result.output(name(id), copies[id]);
  }
  return result;
}

}  // namespace sessile::graph
