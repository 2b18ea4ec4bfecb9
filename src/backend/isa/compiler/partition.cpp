#include "backend/isa/compiler/partition.h"

#include <algorithm>
#include <utility>

#include "backend/isa/compiler/emit/emission.h"
#include "backend/isa/compiler/precedents.h"
#include "backend/isa/compiler/reasons.h"
#include "backend/isa/compiler/select/joins.h"
#include "base/error.h"
#include "ops/value.h"

namespace sessile::isa {
namespace {

/// Beside one for any other node.
constexpr double kHostPriceOfProduct = 1000;
/// These bound the search for one kernel, whatever the depth of the model.
constexpr int kMostFusedProducts = 4;
constexpr int kMostFusedReductions = 6;
constexpr int kMostFusedNodes = 64;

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
  Partitioner(const Terms& terms, const Repertoire& repertoire, int64_t budget,
              const Progress& progress)
      : graph_(terms.graph()),
        market_{terms, repertoire},
        searcher_(market_, budget),
        precedents_(market_),
        progress_(progress),
        budget_(budget),
        is_stored_anyway_(graph_.size()),
        is_term_(graph_.size()),
        is_output_(graph_.size()),
        users_(graph_.size()) {
    for (const graph::Output& output : graph_.outputs())
      is_output_[output.node] = is_stored_anyway_[output.node] = true;
    for (NodeId id = 0; id < graph_.size(); ++id) {
      for (const NodeId input : graph_[id].inputs) users_[input].insert(id);
      if (!is_product(graph_, graph_[id])) continue;
      const NodeId product = graph_[id].inputs[0];
      if (element_count(graph_[product].type.shape) != element_count(graph_[id].type.shape))
        is_term_[product] = !is_output_[product];
      for (const NodeId factor : graph_[product].inputs)
        is_term_[factor] = graph_[factor].as<graph::View>() != nullptr && !is_output_[factor];
    }
  }

  std::vector<Assignment> run() && {
    const bool overlaps = market_.repertoire.description().engines.size() > 1;
    const double share = overlaps ? 1.0 / 3 : 0.5;
    assign_all(0, share);
    if (find_repeated_products()) assign_all(share, share);
    return_beginnings();
    const Stopwatch stopwatch = make_stopwatch(market_.repertoire, graph_);
    for (NodeId id = 0; overlaps && id < graph_.size(); ++id) {
      progress_(share * (2 + static_cast<double>(id) / graph_.size()));
      if (!assignments_[id].is_needed) continue;
      const bool can_be_stored = std::exchange(market_.supplies[id].can_be_stored, false);
      for (Scheduled& kernel : assignments_[id].kernels) searcher_.quicken(kernel, stopwatch);
      market_.supplies[id].can_be_stored = can_be_stored;
    }
    return std::move(assignments_);
  }

 private:
  void assign_all(double done, double share) {
    windows_.assign(graph_.size(), {});
    deferred_.clear();
    assignments_.assign(graph_.size(), {});
    market_.supplies.assign(graph_.size(), {});
    mark_needed();
    mark_dynamic();
    for (NodeId id = 0; id < graph_.size(); ++id) {
      progress_(done + share * id / graph_.size());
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

  /// The host takes the first elementwise steps of an operator for free as it computes the rest.
  void return_beginnings() {
    std::vector<std::set<NodeId>> readers(graph_.size());
    const auto has_reduction = [&](const Scheduled& kernel) {
      return std::ranges::any_of(kernel.nodes(graph_), [&](NodeId node) {
        return graph_[node].as<graph::Reduce>() != nullptr;
      });
    };
    for (NodeId id = graph_.size(); id-- > 0;) {
      if (readers[id].empty() && !is_output_[id] && !has_effect(graph_[id])) continue;
      Assignment& assignment = assignments_[id];
      const auto goes_on = [&](NodeId reader) {
        return assignments_[reader].kernels.empty() && !assignments_[reader].reason.empty() &&
               !graph_[id].origin.empty() && graph_[reader].origin == graph_[id].origin;
      };
      if (assignment.kernels.size() == 1 && !is_output_[id] &&
          !has_reduction(assignment.kernels[0]) && graph_[id].as<graph::Map>() != nullptr &&
          std::ranges::all_of(readers[id], goes_on)) {
        assignment.kernels.clear();
        assignment.reason = assignments_[*readers[id].begin()].reason;
      }
      for (const NodeId source : sources_of(id)) readers[source].insert(id);
    }
    mark_needed();
  }

  std::vector<NodeId> sources_of(NodeId id) const {
    if (assignments_[id].kernels.empty()) return graph_[id].inputs;
    std::vector<NodeId> sources;
    for (const Scheduled& kernel : assignments_[id].kernels) {
      for (const Stored& stored : kernel.reads()) {
        if (stored.node >= 0) sources.push_back(stored.node);
      }
    }
    return sources;
  }

  std::string objection(NodeId id) const {
    return assignments_[id].is_dynamic ? "it follows a size that depends on data"
                                       : objection_to(market_, id);
  }

  bool reduces(NodeId root) const {
    const Needs& window = windows_[root];
    for (size_t bit = 0; bit < window.size(); bit = window._Find_next(bit)) {
      if (graph_[root - static_cast<NodeId>(bit)].as<graph::Reduce>() != nullptr) return true;
    }
    return false;
  }

  /// Foresees `return_beginnings` where it can, which saves the search.
  std::string objection_to_the_rest(NodeId id) const {
    const std::string& origin = graph_[id].origin;
    while (users_[id].size() == 1 && !is_output_[id] && !origin.empty()) {
      id = *users_[id].begin();
      if (graph_[id].origin != origin || graph_[id].as<graph::Map>() == nullptr || is_term_[id])
        break;
      if (std::string reason = objection(id); !reason.empty()) return reason;
    }
    return "";
  }

  /// A kernel may compute what the best kernels of its inputs do, and what has no kernel. So fusion
  /// grows only while it fits on chip and gains.
  Needs window_of(NodeId root) const {
    Needs window = 1;
    for (const NodeId input : graph_[root].inputs) window |= windows_[input] << (root - input);
    int products = 0;
    int reductions = 0;
    int nodes = 0;
    for (size_t bit = 0; bit < window.size(); bit = window._Find_next(bit)) {
      const graph::Node& node = graph_[root - static_cast<NodeId>(bit)];
      products += is_product(graph_, node) ? 1 : 0;
      reductions += node.as<graph::Reduce>() != nullptr ? 1 : 0;
      nodes += node.as<graph::View>() != nullptr ? 0 : 1;
      if (products > kMostFusedProducts || reductions > kMostFusedReductions ||
          nodes > kMostFusedNodes)
        window.reset(bit);
    }
    return window;
  }

  /// The host joins its own results for free, as it writes them.
  void assign_join(NodeId id, const Join& join) {
    const auto is_from_host = [&](const Join::Part& part) {
      const NodeId node =
          market_.terms.resolve({part.source, axis_variables(graph_[part.source].type.shape)}).node;
      return node >= 0 && market_.supplies[node].own.host > 0;
    };
    Supply& supply = market_.supplies[id];
    if (std::ranges::any_of(join.parts, is_from_host) && !is_output_[id]) return;
    supply.own = {0, 1};
    Price on_host = market_.price_of(supply.needs, id);
    on_host += supply.own;
    std::vector<Scheduled> kernels;
    for (const auto& [source, origin] : join.parts) {
      Found found = searcher_.search({id, windows_[id], source, origin}, on_host);
      if (!found.best || found.best->kernel.price.copies > 0) break;
      // Its reader relies on the layout that it has now.
      for (const Stored& read : found.best->reads()) deferred_.erase(read.node);
      kernels.push_back(std::move(*found.best));
    }
    if (kernels.size() == join.parts.size()) {
      assignments_[id].kernels = std::move(kernels);
      assignments_[id].fill = join.fill;
    }
    settle(id);
  }

  void settle(NodeId id) {
    const std::vector<Scheduled>& kernels = assignments_[id].kernels;
    Supply& supply = market_.supplies[id];
    if (!kernels.empty()) {
      supply.own = {};
      supply.needs.reset();
      supply.layout = kernels[0].result().layout;
      windows_[id].reset();
    }
    for (const Scheduled& kernel : kernels) {
      supply.own += kernel.kernel.price;
      supply.needs |= kernel.kernel.needs;
      if (is_stored_anyway_[id] || kernel.job.source != id) continue;
      for (const NodeId node : kernel.nodes(graph_)) {
        if (id - node < kHorizon && !market_.terms.is_constant(node)) windows_[id].set(id - node);
      }
    }
    supply.needs.set(0);
    if (is_stored_anyway_[id]) supply.needs.reset();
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
    windows_[id] = window_of(id);
    if (const std::optional<Join> join =
            assignment.is_dynamic || is_term_[id] ? std::nullopt : as_join(market_.terms, id))
      return assign_join(id, *join);
    if (is_term_[id] || (is_view && !is_output_[id])) return;
    // What changes nothing is no more work than a view, and the host's own results stay there.
    if (!assignment.is_dynamic && element_count(node.type.shape) != 0) {
      const Element source = market_.terms.resolve({id, axis_variables(node.type.shape)});
      if (source.node != id && source.node >= 0 && !market_.supplies[source.node].layout &&
          graph_[source.node].as<graph::Parameter>() == nullptr)
        return;
    }

    supply.own = price_on_host(node);
    if (!is_view) assignment.reason = objection(id);
    supply.might_be_fused = !is_view && assignment.reason.empty();
    if (supply.might_be_fused && !reduces(id)) assignment.reason = objection_to_the_rest(id);
    const bool is_tried =
        assignment.reason.empty() && !assignment.is_dynamic && element_count(node.type.shape) != 0;
    if (is_tried && can_defer(id) && search(id, is_product(graph_, node) ? own_terms(id) : 1)) {
      const Needs window = windows_[id];
      settle(id);
      windows_[id] = window;
      deferred_.insert(id);
    } else if (is_tried) {
      search_fully(id);
    } else {
      settle(id);
    }
  }

  Price price_on_host(const graph::Node& node) const {
    if (node.as<graph::View>() != nullptr) return {0, 1};
    return {is_product(graph_, node) ? kHostPriceOfProduct : 1};
  }

  /// Whether all its uses meet in one operation, with no product, join or host on the way.
  bool can_defer(NodeId id) const {
    std::set<NodeId> open;
    for (NodeId next = id; next - id < kMostFusedNodes && !is_stored_anyway_[next];) {
      open.insert(users_[next].begin(), users_[next].end());
      if (open.empty()) break;
      next = open.extract(open.begin()).value();
      if (is_term_[next] || assignments_[next].is_dynamic) break;
      if (market_.terms.skip({next, axis_variables(graph_[next].type.shape)})) continue;
      if (!objection(next).empty()) break;
      if (open.empty()) return true;
    }
    return false;
  }

  Needs own_terms(NodeId id) const { return (Needs(1) << (id - graph_[id].inputs[0])) | Needs(1); }

  /// True if it finds a kernel that leaves nothing new to the host.
  bool search(NodeId id, const Needs& window) {
    Assignment& assignment = assignments_[id];
    Supply& supply = market_.supplies[id];
    const graph::Node& node = graph_[id];
    supply.own = price_on_host(node);
    supply.layout.reset();
    supply.needs.reset();
    for (const NodeId input : node.inputs) supply.needs |= market_.needs_of(input, id);
    Price on_host = supply.own;
    on_host += market_.price_of(supply.needs, id);
    supply.can_be_stored = false;
    const Job job{id, window, id};
    Found found = precedents_.solve(job, [&] { return searcher_.search(job, on_host); });
    supply.can_be_stored = true;
    assignment.kernels.clear();
    assignment.reason = found.best || node.as<graph::View>() != nullptr
                            ? ""
                            : reason_for(found.obstacle, market_.repertoire, budget_);
    assignment.is_out_of_budget = found.obstacle == Found::Obstacle::out_of_budget;
    if (!found.best) return false;
    assignment.kernels.push_back(std::move(*found.best));
    return std::ranges::none_of(sources_of(id), [&](NodeId source) {
      return market_.supplies[source].might_be_fused && !market_.supplies[source].layout;
    });
  }

  /// A deferred node that is stored after all gets its best kernel, maybe with another layout.
  void search_fully(NodeId id) {
    for (bool is_stale = true; std::exchange(is_stale, false);) {
      search(id, windows_[id] = window_of(id));
      is_stale = complete_sources(id);
    }
    settle(id);
  }

  /// Whether any was deferred.
  bool complete_sources(NodeId id) {
    bool is_any = false;
    for (const NodeId source : sources_of(id)) {
      const bool is_deferred = deferred_.erase(source) != 0;
      if (is_deferred) search_fully(source);
      const bool is_passed_through =
          assignments_[source].kernels.empty() && market_.supplies[source].own.host == 0 &&
          !assignments_[source].is_dynamic && !market_.terms.is_constant(source);
      is_any = (is_passed_through && complete_sources(source)) || is_deferred || is_any;
    }
    return is_any;
  }

  /// Each kernel was priced as if it were alone. Where two compute the same reduction, the last
  /// nodes that they share become free to read.
  bool find_repeated_products() {
    std::vector<std::set<NodeId>> computed_by(graph_.size());
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (!assignments_[id].is_needed) continue;
      std::set<NodeId> nodes = {id};
      for (const Scheduled& kernel : assignments_[id].kernels) nodes.merge(kernel.nodes(graph_));
      for (const NodeId node : nodes) {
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
        if (assignments_[input].is_needed || !assignments_[input].kernels.empty())
          is_stored_anyway_[input] = true;
      }
      if (computed_by[id].size() > 1 && assignments_[id].is_needed) is_stored_anyway_[id] = true;
    }
    return is_any;
  }

  const graph::Graph& graph_;
  Market market_;
  Searcher searcher_;
  Precedents precedents_;
  const Progress& progress_;
  /// By node, what a kernel that reads it may compute instead.
  std::vector<Needs> windows_;
  int64_t budget_;
  std::vector<Assignment> assignments_;
  std::vector<bool> is_stored_anyway_;
  /// The products of a contraction, and the views of their factors.
  std::vector<bool> is_term_;
  std::vector<bool> is_output_;
  std::vector<std::set<NodeId>> users_;
  /// Those whose kernels are unfused so far, as their users will most likely compute them.
  std::set<NodeId> deferred_;
};

}  // namespace

std::vector<Assignment> partition(const Terms& terms, const Repertoire& repertoire, int64_t budget,
                                  const Progress& progress) {
  return Partitioner(terms, repertoire, budget, progress).run();
}

}  // namespace sessile::isa
