#include "driver/extensions.h"

#include <algorithm>

#include "graph/copy.h"

namespace sessile::driver {
namespace {

using graph::Graph;
using graph::Node;
using graph::NodeId;

/// The axis along which a view goes on past all of its first source.
std::optional<int> extended_axis(const Graph& graph, const Node& node) {
  const auto* view = node.as<graph::View>();
  if (view == nullptr || view->map.size() < 2) return std::nullopt;
  const Piece& first = view->map[0];
  const Coordinates axes = axis_variables(node.type.shape);
  const Shape& source = graph[node.inputs[first.source]].type.shape;
  if (first.coordinates != axes) return std::nullopt;
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    Shape shape = source;
    shape[axis] = node.type.shape[axis];
    if (shape == node.type.shape && runtime::as_symbol(source[axis]) != nullptr &&
        first.guard == Guard{source[axis] - 1 - axes[axis]})
      return static_cast<int>(axis);
  }
  return std::nullopt;
}

/// The nodes from an output back to the view that extends an input, which are all updates.
struct Chain {
  std::vector<NodeId> nodes;
  NodeId input = -1;
  runtime::Extension extension;
};

std::optional<Chain> find_chain(const Graph& graph, int output, const std::vector<int>& readers) {
  Chain chain{{graph.outputs()[output].node}};
  while (graph[chain.nodes.back()].as<graph::Scatter>() != nullptr) {
    chain.nodes.push_back(graph[chain.nodes.back()].inputs[0]);
    if (readers[chain.nodes.back()] != 1) return std::nullopt;
  }
  const Node& view = graph[chain.nodes.back()];
  const auto axis = extended_axis(graph, view);
  if (!axis) return std::nullopt;
  chain.input = view.inputs[view.as<graph::View>()->map[0].source];
  const auto input = std::ranges::find(graph.parameters(), chain.input);
  if (input == graph.parameters().end() || readers[chain.input] != 1 ||
      std::ranges::count(view.as<graph::View>()->map, view.as<graph::View>()->map[0].source,
                         &Piece::source) != 1)
    return std::nullopt;
  chain.extension = {static_cast<int>(input - graph.parameters().begin()), output, *axis, 0,
                     view.type.shape[*axis]};
  return chain;
}

/// The view, as an update of `whole` by what follows its first source.
NodeId append(Graph& graph, Node view, NodeId whole, int axis) {
  IndexMap& map = std::get<graph::View>(view.primitive).map;
  NodeId& first = view.inputs[map[0].source];
  const Expr filled = graph[first].type.shape[axis];
  map.erase(map.begin());
  first = view.inputs[map[0].source];
  view.type.shape[axis] = view.type.shape[axis] - filled;
  Coordinates place = axis_variables(view.type.shape);
  place[axis] = place[axis] + filled;
  Substitution shifted;
  for (int each = 0; each < std::ssize(place); ++each) shifted[each] = place[each];
  for (Piece& piece : map) {
    piece.guard = substitute(piece.guard, shifted);
    piece.coordinates = substitute(piece.coordinates, shifted);
  }
  graph.set_origin(view.origin);
  return graph.scatter({place}, {whole, graph.add(std::move(view))});
}

/// A difference that is kept from being negative, as a range's length is.
Expr unclamped(const Expr& size) {
  const AtomNode* atom = size.atom();
  if (atom == nullptr || atom->kind != AtomKind::maximum) return size;
  if (atom->left == 0) return atom->right;
  return atom->right == 0 ? atom->left : size;
}

/// Solves `difference = 0` for a symbol that is then the sum of `past` and one other.
std::map<int, Expr> solve_for_total(const Expr& difference, const Expr& past) {
  for (const Expr& rest : {difference + past, past - difference}) {
    if (rest.terms().size() != 2) continue;
    for (const Term& term : rest.terms()) {
      const Expr total = Expr::from_terms({term});
      const Expr added = total - rest;
      const AtomNode* whole = runtime::as_symbol(total);
      const AtomNode* part = runtime::as_symbol(added);
      if (whole == nullptr || part == nullptr || total == past || added == past) continue;
      const Expr some =
          Expr::symbol(part->number, part->name, {1, part->interval.upper}, part->typical);
      return {{part->number, some}, {whole->number, past + some}};
    }
  }
  return {};
}

/// Exporters name a mask's length apart from the cache's and the new positions', although it is
/// their sum. In general either might be one, and broadcast, which leaves no two sizes of a layer
/// provably equal, and so nothing to fuse.
std::map<int, Expr> sizes_that_agree(const Graph& graph, const Expr& past) {
  std::map<int, Expr> sizes;
  for (NodeId id = 0; id < graph.size() && sizes.empty(); ++id) {
    for (const Expr& size : graph[id].type.shape) {
      if (size.terms().size() != 1 || size.terms()[0].factors.size() != 2) continue;
      for (const Atom& factor : size.terms()[0].factors) {
        if (factor->kind == AtomKind::maximum && sizes.empty())
          sizes = solve_for_total(unclamped(factor->left) - unclamped(factor->right), past);
      }
    }
  }
  const auto is_given = [&](const auto& entry) {
    return std::ranges::any_of(graph.parameters(), [&](NodeId id) {
      return std::ranges::any_of(graph[id].type.shape, [&](const Expr& size) {
        return runtime::as_symbol(size) != nullptr && size.atom()->number == entry.first;
      });
    });
  };
  return std::ranges::all_of(sizes, is_given) ? sizes : std::map<int, Expr>();
}

std::vector<int> count_readers(const Graph& graph) {
  std::vector<int> readers(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId input : graph[id].inputs) ++readers[input];
  }
  for (const graph::Output& output : graph.outputs()) ++readers[output.node];
  return readers;
}

}  // namespace

std::optional<Graph> with_agreeing_lengths(const Graph& graph, const std::vector<int>& donated) {
  if (donated.empty()) return std::nullopt;
  const std::vector<int> readers = count_readers(graph);
  for (int output = 0; output < std::ssize(graph.outputs()); ++output) {
    const auto chain = find_chain(graph, output, readers);
    if (!chain || std::ranges::count(donated, chain->extension.input) == 0) continue;
    const Expr& past = graph[chain->input].type.shape[chain->extension.axis];
    return with_required_sizes(with_sizes(graph, sizes_that_agree(graph, past)));
  }
  return std::nullopt;
}

std::optional<Extended> with_room(const Graph& graph, const std::vector<int>& donated) {
  if (donated.empty()) return std::nullopt;
  const std::vector<int> readers = count_readers(graph);
  Extended result{{}, {}, donated};
  std::vector<NodeId> copies(graph.size(), -1);
  for (const NodeId id : graph.parameters())
    copies[id] = result.graph.parameter(graph[id].as<graph::Parameter>()->name, graph[id].type);
  // For each node of a chain, its extension; and for each of those, the latest tensor with room.
  std::map<NodeId, size_t> chains;
  std::vector<NodeId> wholes;
  int symbols = graph::count_symbols(graph);
  for (int output = 0; output < std::ssize(graph.outputs()); ++output) {
    auto chain = find_chain(graph, output, readers);
    if (!chain || std::erase(result.donated, chain->extension.input) == 0) continue;
    graph::TensorType type = graph[chain->input].type;
    type.shape[chain->extension.axis] = chain->extension.room = Expr::symbol(
        symbols++, "room", {0, Expr::kLargestSymbol}, 2 * estimate(chain->extension.length));
    for (const NodeId id : chain->nodes) chains[id] = wholes.size();
    result.donated.push_back(static_cast<int>(result.graph.parameters().size()));
    wholes.push_back(
        result.graph.parameter(graph[chain->input].as<graph::Parameter>()->name, type));
    result.extensions.push_back(chain->extension);
  }
  if (wholes.empty()) return std::nullopt;

  for (NodeId id = 0; id < graph.size(); ++id) {
    if (copies[id] >= 0) continue;
    Node node = graph[id];
    for (NodeId& input : node.inputs) input = copies[input];
    const auto chain = chains.find(id);
    if (chain == chains.end()) {
      copies[id] = result.graph.add(std::move(node));
      if (graph.is_moved(id)) result.graph.mark_moved(copies[id]);
      continue;
    }
    NodeId& whole = wholes[chain->second];
    if (node.as<graph::View>() != nullptr) {
      whole = append(result.graph, std::move(node), whole, result.extensions[chain->second].axis);
    } else {
      node.inputs[0] = whole;
      node.type = result.graph[whole].type;
      whole = result.graph.add(std::move(node));
    }
    const Shape& shape = graph[id].type.shape;
    copies[id] = result.graph.view(shape, {{{}, 0, axis_variables(shape)}}, {whole});
  }
  for (const auto& [condition, message] : graph.requirements())
    result.graph.require(condition, message);
  for (int output = 0; output < std::ssize(graph.outputs()); ++output) {
    const auto& [name, node] = graph.outputs()[output];
    const auto extension =
        std::ranges::find(result.extensions, output, &runtime::Extension::output);
    result.graph.output(name, extension == result.extensions.end()
                                  ? copies[node]
                                  : wholes[extension - result.extensions.begin()]);
  }
  return result;
}

bool is_in_place(const plan::Plan& plan, const Extended& extended) {
  size_t added = plan.inputs.size() - extended.extensions.size();
  return std::ranges::all_of(extended.extensions, [&](const runtime::Extension& extension) {
    const auto donation =
        std::ranges::find(plan.donations, plan.inputs[added++], &plan::Donation::input);
    return donation != plan.donations.end() && donation->output == plan.outputs[extension.output];
  });
}

void add_extensions(runtime::Program& program, const std::vector<runtime::Extension>& extensions) {
  for (size_t count = 0; count < extensions.size(); ++count) {
    const runtime::SlotId added = program.inputs.back();
    program.inputs.pop_back();
    std::erase_if(program.donations,
                  [&](const runtime::Donation& each) { return each.input == added; });
    program.slots[added].storage = runtime::Storage::unused;
  }
  program.extensions = extensions;
}

}  // namespace sessile::driver
