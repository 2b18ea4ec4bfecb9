#include "backend/isa/compiler/partition.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "ops/value.h"

namespace sessile::isa {
namespace {

/// Beside one for any other node.
constexpr double kHostPriceOfProduct = 1000;

bool has_symbols(const std::vector<Expr>& expressions) {
  bool found = false;
  for (const Expr& expression : expressions)
    visit_atoms(expression, [&](const Atom& atom) { found |= atom->kind == AtomKind::symbol; });
  return found;
}

bool mentions_symbols(const graph::Node& node) {
  if (has_symbols(node.type.shape) || node.as<graph::Extent>() != nullptr) return true;
  if (const auto* index = node.as<graph::Index>()) return has_symbols({index->value});
  if (const auto* scatter = node.as<graph::Scatter>()) return has_symbols(scatter->coordinates);
  const auto* view = node.as<graph::View>();
  return view != nullptr && std::ranges::any_of(view->map, [](const Piece& piece) {
           return has_symbols(piece.guard) || has_symbols(piece.coordinates);
         });
}

class Partitioner {
 public:
  Partitioner(const Terms& terms, const Repertoire& repertoire, int64_t budget)
      : graph_(terms.graph()),
        market_{terms, repertoire},
        guesser_(terms, repertoire),
        budget_(budget),
        is_stored_anyway_(graph_.size()),
        is_term_(graph_.size()),
        is_output_(graph_.size()) {
    for (const graph::Output& output : graph_.outputs())
      is_output_[output.node] = is_stored_anyway_[output.node] = true;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!is_product(graph_, graph_[id])) continue;
      const NodeId product = graph_[id].inputs[0];
      if (element_count(graph_[product].type.shape) != element_count(graph_[id].type.shape))
        is_term_[product] = !is_output_[product];
      for (const NodeId factor : graph_[product].inputs)
        is_term_[factor] = graph_[factor].as<graph::View>() != nullptr && !is_output_[factor];
    }
  }

  std::vector<Assignment> run() && {
    assign();
    if (find_repeated_products()) assign();
    return std::move(assignments_);
  }

 private:
  void assign() {
    assignments_.assign(graph_.size(), {});
    market_.supplies.assign(graph_.size(), {});
    mark_needed();
    mark_dynamic();
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (assignments_[id].is_needed) assign(id);
    }
    mark_needed();
  }

  void mark_dynamic() {
    bool is_any = false;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const graph::Node& node = graph_[id];
      // A nested graph may use any symbol that is known by then.
      const bool is_nested = node.as<graph::If>() != nullptr || node.as<graph::While>() != nullptr;
      assignments_[id].is_dynamic = mentions_symbols(node) || (is_nested && is_any) ||
                                    std::ranges::any_of(node.inputs, [&](NodeId input) {
                                      return assignments_[input].is_dynamic;
                                    });
      is_any = is_any || assignments_[id].is_dynamic;
      if (assignments_[id].is_dynamic && node.as<graph::Result>() != nullptr &&
          !std::exchange(assignments_[node.inputs[0]].is_dynamic, true))
        id = node.inputs[0];
    }
  }

  void mark_needed() {
    for (NodeId id = 0; id < graph_.size(); ++id)
      assignments_[id].is_needed = is_output_[id] || has_effect(graph_[id]);
    for (NodeId id = graph_.size(); id-- > 0;) {
      if (!assignments_[id].is_needed) continue;
      for (const NodeId source : sources_of(id)) assignments_[source].is_needed = true;
    }
  }

  std::vector<NodeId> sources_of(NodeId id) const {
    if (!assignments_[id].kernel) return graph_[id].inputs;
    std::vector<NodeId> sources;
    for (const Stored& stored : assignments_[id].kernel->reads()) {
      if (stored.node >= 0) sources.push_back(stored.node);
    }
    return sources;
  }

  /// What rules the node out before any search, or nothing.
  std::string objection(NodeId id) const {
    const graph::Node& node = graph_[id];
    const auto* map = node.as<graph::Map>();
    const auto* reduce = node.as<graph::Reduce>();
    if (assignments_[id].is_dynamic) return "it follows a size that depends on data";
    if (element_count(node.type.shape) == 0) return "it is empty";
    if (map == nullptr && reduce == nullptr)
      return "only elementwise operations and reductions are matched with instructions";
    const Repertoire& repertoire = market_.repertoire;
    if (!repertoire.gives(node.type.element))
      return fmt::format("no instruction gives {}", name_of(node.type.element));
    Element element{id, axis_variables(node.type.shape)};
    const Operation operation = map != nullptr ? map->operation : reduce->operation;
    const auto is_known = [&](const Form& form) {
      return repertoire.has(form.operation) ||
             (form.kind == Form::Kind::clamp &&
              (repertoire.has(Operation::maximum) || repertoire.has(Operation::minimum)));
    };
    if (!repertoire.has(operation) && !market_.terms.skip(element) &&
        std::ranges::none_of(market_.terms.open(element, kFirstReducedVariable), is_known))
      return fmt::format("no instruction has the operation {}", name_of(operation));
    return "";
  }

  std::string explain(Found::Obstacle obstacle) const {
    if (obstacle == Found::Obstacle::out_of_budget) {
      return fmt::format(
          "the search ran out of its budget of {} goals, so a larger one may find code", budget_);
    }
    if (obstacle == Found::Obstacle::no_room)
      return "instructions compute it, but no order was found in which their tiles fit the buffers";
    if (obstacle == Found::Obstacle::no_gain)
      return "the instructions that compute it would leave the host more work";
    std::string reason = "no sequence of instructions computes it from main memory and stores it";
    for (const auto& [name, cause] : market_.repertoire.unused())
      reason += fmt::format("; '{}' is not used, as {}", name, cause);
    return reason;
  }

  void assign(NodeId id) {
    const graph::Node& node = graph_[id];
    Assignment& assignment = assignments_[id];
    Supply& supply = market_.supplies[id];
    supply.is_output = is_output_[id];
    supply.can_be_stored = !is_term_[id];
    if (!assignment.is_dynamic &&
        (market_.terms.is_constant(id) || node.as<graph::Parameter>() != nullptr))
      return;
    for (const NodeId input : node.inputs) supply.needs |= market_.needs_of(input, id);
    const bool is_view = node.as<graph::View>() != nullptr;
    if (is_term_[id] || (is_view && !is_output_[id])) return;
    // What changes nothing is no more work than a view, and the host's own results stay there.
    if (!assignment.is_dynamic && element_count(node.type.shape) != 0) {
      const Element source = market_.terms.resolve({id, axis_variables(node.type.shape)});
      if (source.node != id && source.node >= 0 && !market_.supplies[source.node].layout &&
          graph_[source.node].as<graph::Parameter>() == nullptr)
        return;
    }

    supply.own = {is_view ? 0 : (is_product(graph_, node) ? kHostPriceOfProduct : 1),
                  is_view ? 1.0 : 0};
    if (!is_view) assignment.reason = objection(id);
    supply.might_be_fused = !is_view && assignment.reason.empty();
    if (assignment.reason.empty() && !assignment.is_dynamic &&
        element_count(node.type.shape) != 0) {
      Price on_host = supply.own;
      supply.can_be_stored = false;
      Found found =
          search(market_, guesser_, id, on_host += market_.price_of(supply.needs, id), budget_);
      supply.can_be_stored = true;
      assignment.kernel = std::move(found.best);
      if (!assignment.kernel && !is_view) assignment.reason = explain(found.obstacle);
      assignment.is_out_of_budget = found.obstacle == Found::Obstacle::out_of_budget;
    }
    if (assignment.kernel) {
      supply.own = assignment.kernel->kernel.price;
      supply.needs = assignment.kernel->kernel.needs;
      supply.layout = assignment.kernel->result().layout;
    }
    supply.needs.set(0);
    if (is_stored_anyway_[id]) supply.needs.reset();
  }

  /// Each kernel was priced as if it were alone. Where two compute the same reduction, the last
  /// nodes that they share become free to read.
  bool find_repeated_products() {
    std::vector<std::set<NodeId>> computed_by(graph_.size());
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const std::optional<Scheduled>& kernel = assignments_[id].kernel;
      if (!assignments_[id].is_needed) continue;
      for (const NodeId node : kernel ? kernel->nodes(graph_) : std::set{id}) {
        if (!market_.terms.is_constant(node)) computed_by[node].insert(id);
      }
    }
    bool is_any = false;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      is_any = is_any || (computed_by[id].size() > 1 && graph_[id].as<graph::Reduce>() != nullptr);
      for (NodeId input : graph_[id].inputs) {
        if (computed_by[id].empty() || computed_by[input].size() <= computed_by[id].size())
          continue;
        while (graph_[input].as<graph::View>() != nullptr) input = graph_[input].inputs[0];
        is_stored_anyway_[input] = true;
      }
      if (computed_by[id].size() > 1 && assignments_[id].is_needed) is_stored_anyway_[id] = true;
    }
    return is_any;
  }

  const graph::Graph& graph_;
  Market market_;
  Guesser guesser_;
  int64_t budget_;
  std::vector<Assignment> assignments_;
  std::vector<bool> is_stored_anyway_;
  /// The products of a contraction, and the views of their factors.
  std::vector<bool> is_term_;
  std::vector<bool> is_output_;
};

}  // namespace

std::vector<Assignment> partition(const Terms& terms, const Repertoire& repertoire,
                                  int64_t budget) {
  return Partitioner(terms, repertoire, budget).run();
}

}  // namespace sessile::isa
