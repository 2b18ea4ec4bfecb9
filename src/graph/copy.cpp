#include "graph/copy.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "index/draws.h"

namespace sessile::graph {

std::vector<NodeId> copy_into(Graph& target, const Graph& source,
                              const std::vector<NodeId>& arguments,
                              const std::map<NodeId, NodeId>& known) {
  std::vector<NodeId> copies(source.size(), -1);
  for (const auto& [id, copy] : known) copies[id] = copy;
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

Graph with_sizes(const Graph& source, const std::map<int, Expr>& sizes) {
  const auto fix = [&](Expr& expression) {
    expression = replace(expression, [&](const AtomNode& atom) -> std::optional<Expr> {
      const auto size = atom.kind == AtomKind::symbol ? sizes.find(atom.number) : sizes.end();
      return size == sizes.end() ? std::nullopt : std::optional<Expr>(size->second);
    });
  };
  const auto fix_all = [&](std::vector<Expr>& expressions) {
    std::ranges::for_each(expressions, fix);
  };
  const auto fix_nested = [&](std::shared_ptr<const Graph>& nested,
                              std::vector<TensorType>& types) {
    nested = std::make_shared<Graph>(with_sizes(*nested, sizes));
    for (TensorType& type : types) fix_all(type.shape);
  };
  Graph result;
  for (auto [condition, message] : source.requirements()) {
    fix(condition);
    if (!is_nonnegative(condition)) result.require(condition, message);
  }
  std::vector<NodeId> copies;
  for (NodeId id = 0; id < source.size(); ++id) {
    Node node = source[id];
    fix_all(node.type.shape);
    for (NodeId& input : node.inputs) input = copies[input];
    if (auto* index = std::get_if<Index>(&node.primitive)) {
      fix(index->value);
    } else if (auto* scatter = std::get_if<Scatter>(&node.primitive)) {
      fix_all(scatter->coordinates);
    } else if (auto* loop = std::get_if<While>(&node.primitive)) {
      fix_nested(loop->body, loop->results);
    } else if (auto* branch = std::get_if<If>(&node.primitive)) {
      fix_nested(branch->then_graph, branch->results);
      fix_nested(branch->else_graph, branch->results);
    } else if (auto* view = std::get_if<View>(&node.primitive)) {
      for (Piece& piece : std::exchange(view->map, {})) {
        fix_all(piece.guard);
        fix_all(piece.coordinates);
        const std::optional<Guard> guard = simplify(piece.guard);
        if (guard && (view->map.empty() || !view->map.back().guard.empty()))
          view->map.push_back({*guard, piece.source, piece.coordinates});
      }
    }
    const auto* parameter = node.as<Parameter>();
    copies.push_back(parameter != nullptr ? result.parameter(parameter->name, node.type)
                                          : result.add(std::move(node)));
    if (source.is_moved(id)) result.mark_moved(copies.back());
  }
  for (const auto& [name, node] : source.outputs()) result.output(name, copies[node]);
  return result;
}

Graph with_required_sizes(const Graph& source) {
  std::map<int, Expr> sizes;
  const auto is_required = [&](const Expr& condition) {
    return std::ranges::count(source.requirements(), condition, &Requirement::condition) != 0;
  };
  for (const NodeId id : source.parameters()) {
    for (const Expr& size : source[id].type.shape) {
      const AtomNode* symbol = size.atom();
      if (symbol == nullptr || symbol->kind != AtomKind::symbol ||
          !sizes.try_emplace(symbol->number, size).second)
        continue;
      for (const Requirement& requirement : source.requirements()) {
        const Expr least = size - requirement.condition;
        if (least.constant() && is_required(least - size)) sizes[symbol->number] = least;
      }
    }
  }
  std::erase_if(sizes, [](const auto& entry) { return !entry.second.constant(); });
  return with_sizes(source, sizes);
}

Graph with_fixed_draws(const Graph& source) {
  std::map<int, Expr> draws;
  const std::function<void(const Graph&)> find = [&](const Graph& graph) {
    for (NodeId id = 0; id < graph.size(); ++id) {
      if (const auto* branch = graph[id].as<If>())
        find(*branch->then_graph), find(*branch->else_graph);
      const auto* extent = graph[id].as<Extent>();
      if (extent != nullptr && is_draw(*extent->symbol.atom()))
        draws[extent->symbol.atom()->number] = 0;
    }
  };
  find(source);
  return draws.empty() ? source : with_sizes(source, draws);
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
