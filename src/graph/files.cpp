#include "graph/files.h"

namespace sessile::graph {
namespace {

void add_files(const Graph& graph, FileWatch& files) {
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (const auto* constant = graph[id].as<Constant>()) files.add(constant->value.data);
    if (const auto* loop = graph[id].as<While>()) add_files(*loop->body, files);
    if (const auto* branch = graph[id].as<If>()) {
      add_files(*branch->then_graph, files);
      add_files(*branch->else_graph, files);
    }
  }
}

}  // namespace

FileWatch files_of(const Graph& graph) {
  FileWatch files;
  add_files(graph, files);
  return files;
}

}  // namespace sessile::graph
