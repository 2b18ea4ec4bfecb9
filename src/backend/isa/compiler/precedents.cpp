#include "backend/isa/compiler/precedents.h"

#include <algorithm>

namespace sessile::isa {
namespace {

/// All that a search can tell about a node, but for its inputs.
void describe_node(const Market& market, NodeId id, std::vector<uint64_t>& words) {
  const graph::Node& node = market.terms.graph()[id];
  const Supply& supply = market.supplies[id];
  const auto add = [&](auto... numbers) { (words.push_back(static_cast<uint64_t>(numbers)), ...); };
  const auto add_all = [&](const std::vector<Expr>& expressions) {
    add(expressions.size());
    for (const Expr& expression : expressions) add(expression.hash());
  };
  const Element element = market.terms.tidy({id, axis_variables(node.type.shape)});
  add(node.primitive.index(), node.type.element, element.role, element.literal.bits,
      market.terms.is_constant(id), supply.is_output, supply.can_be_stored, supply.might_be_fused,
      supply.needs.test(0), supply.own.host, supply.own.copies,
      supply.layout ? supply.layout->size() + 1 : 0);
  add_all(node.type.shape);
  add_all(element.at);
  for (const Split& split : supply.layout.value_or(Layout()))
    add(split.axis, split.divisor, split.extent);
  if (const auto* map = node.as<graph::Map>()) add(map->operation);
  if (const auto* reduce = node.as<graph::Reduce>()) add(reduce->operation);
  if (const auto* view = node.as<graph::View>()) {
    for (const Piece& piece : view->map) {
      add(piece.source);
      add_all(piece.guard);
      add_all(piece.coordinates);
    }
  }
}

}  // namespace

// An instruction that computes a node of the window may also cover some beyond it.
std::vector<uint64_t> Precedents::describe(const Job& job, std::vector<NodeId>& nodes) const {
  const graph::Graph& graph = market_.terms.graph();
  std::map<NodeId, int, std::greater<>> reaches = {{job.root, 0}};
  std::set<NodeId> opened;
  for (auto& [id, reach] : reaches) {
    const graph::Node& node = graph[id];
    if (market_.terms.is_constant(id) || (job.root - id < kHorizon && job.window[job.root - id]))
      reach = market_.repertoire.deepest_pattern();
    const bool is_view = node.as<graph::View>() != nullptr;
    const bool is_matched = node.as<graph::Map>() != nullptr || node.as<graph::Reduce>() != nullptr;
    if (!is_view && (!is_matched || reach <= 0)) continue;
    opened.insert(id);
    for (const NodeId input : node.inputs)
      reaches[input] = std::max(reaches[input], reach - (is_view ? 0 : 1));
  }
  std::vector<uint64_t> words;
  std::map<NodeId, uint64_t> numbers = {{job.root, 0}};
  nodes = {job.root};
  for (size_t next = 0; next < nodes.size(); ++next) {
    const NodeId id = nodes[next];
    describe_node(market_, id, words);
    words.push_back(job.root - id < kHorizon && job.window[job.root - id] ? 1 : 0);
    words.push_back(opened.contains(id) ? graph[id].inputs.size() : 0);
    for (const NodeId input : opened.contains(id) ? graph[id].inputs : std::vector<NodeId>()) {
      const auto [entry, is_new] = numbers.try_emplace(input, nodes.size());
      if (is_new) nodes.push_back(input);
      words.push_back(entry->second);
    }
  }
  return words;
}

Found Precedents::solve(const Job& job, const std::function<Found()>& search) {
  std::vector<NodeId> nodes;
  const std::vector<uint64_t> key = describe(job, nodes);
  const auto precedent = known_.find(key);
  if (precedent == known_.end())
    return known_.emplace(key, Precedent{nodes, search()}).first->second.found;
  Found found = precedent->second.found;
  if (!found.best) return found;
  bool is_covered = true;
  const auto translate = [&, &old = precedent->second.nodes](NodeId& node) {
    const auto position = std::ranges::find(old, node) - old.begin();
    is_covered = is_covered && position < std::ssize(old);
    if (is_covered) node = nodes[position];
  };
  Selected& kernel = found.best->kernel;
  std::ranges::for_each(kernel.computed, translate);
  std::ranges::sort(kernel.computed);
  for (Task& task : kernel.tasks) {
    for (std::optional<Access>& access : task.accesses) {
      if (access && access->stored.node >= 0) translate(access->stored.node);
    }
  }
  // It looked through operations that change nothing, to beyond what was described.
  if (!is_covered) return search();
  found.best->job = job;
  kernel.needs.reset();
  for (const Stored& read : found.best->reads()) {
    if (read.node >= 0) kernel.needs |= market_.needs_of(read.node, job.root);
  }
  return found;
}

}  // namespace sessile::isa
