// What became of the source model's data movement, in words for the report.

#include <algorithm>

#include "base/error.h"
#include "plan/analysis/dependences.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

constexpr size_t kMostPiecesShown = 8;

std::string name_of(const graph::Node& node) {
  if (const auto* parameter = node.as<graph::Parameter>())
    return fmt::format("input \"{}\"", parameter->name);
  const auto* constant = node.as<graph::Constant>();
  if (constant == nullptr) return node.origin;
  return constant->value.size() == 1 ? to_string(constant->value.get(0)) : "constant";
}

/// One line for each piece.
std::string describe_map(const graph::Graph& graph, const graph::Node& node) {
  if (const auto* scatter = node.as<graph::Scatter>()) {
    return fmt::format("{}, updated at {}", name_of(graph[node.inputs[0]]),
                       to_string(scatter->coordinates));
  }
  const auto* view = node.as<graph::View>();
  if (view == nullptr) return node.origin;
  std::string text;
  for (const Piece& piece :
       std::span(view->map).first(std::min(view->map.size(), kMostPiecesShown))) {
    text += (text.empty() ? "" : "\n") + name_of(graph[node.inputs[piece.source]]);
    if (!piece.coordinates.empty()) text += to_string(piece.coordinates);
    for (const Expr& condition : piece.guard) {
      text += fmt::format(" {} {} >= 0", &condition == piece.guard.data() ? "if" : "and",
                          to_string(condition));
    }
  }
  if (view->map.size() > kMostPiecesShown)
    text += fmt::format("\nand {} more pieces", view->map.size() - kMostPiecesShown);
  return text;
}

std::string reason_for(const Stage& copy, const Plan& plan, bool is_dense, bool is_updated,
                       const Options& options) {
  const bool reads_input = std::ranges::any_of(
      reads_of(copy), [&](BufferId id) { return plan.buffers[id].storage == Storage::input; });
  if (!options.virtual_tensors) return "virtual tensors are switched off";
  if (is_kept_copy(copy)) return "a tuning record asks for it";
  if (is_updated) {
    return reads_input ? "a scatter cannot write into an input unless it is donated and returned"
                       : "a scatter's base is still needed afterwards";
  }
  if (plan.buffers[copy.stores[0].buffer].storage == Storage::output) {
    return "an output needs memory of its own, and no kernel computes these elements";
  }
  if (is_dense) return "control flow and index tables need a dense tensor";
  return "reading or writing through the map would cost more than the copy";
}

}  // namespace

void describe_movement(Plan& plan, const graph::Graph& graph, const std::vector<BufferId>& stored,
                       const Options& options) {
  const std::vector<bool> is_dense = find_dense_buffers(plan);
  std::set<BufferId> updated;
  for (const Stage* stage : stages_of(plan)) {
    for (const Store& store : stage->stores) {
      if (store.is_update) updated.insert(store.buffer);
    }
  }
  const std::vector<int> writers = count_writers(plan);
  std::set<BufferId> copied;
  for (const Stage* stage : stages_of(plan)) {
    const BufferId id = stage->stores[0].buffer;
    if (!is_copy(*stage) || stage->stores[0].is_update) continue;
    copied.insert(id);
    std::string& reason = plan.buffers[id].copy_reason;
    if (reason.empty())
      reason = reason_for(*stage, plan, is_dense[id], updated.contains(id), options);
  }
  for (graph::NodeId id = 0; id < graph.size(); ++id) {
    const graph::Node& node = graph[id];
    if (!graph.is_moved(id) || copied.contains(stored[id]) || node.as<graph::Constant>()) continue;
    plan.virtual_tensors.push_back(
        {node.origin, node.type.element, node.type.shape, describe_map(graph, node),
         node.as<graph::Scatter>() != nullptr || (stored[id] >= 0 && writers[stored[id]] > 0)});
  }
}

}  // namespace sessile::plan
