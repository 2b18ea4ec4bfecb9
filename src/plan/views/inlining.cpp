#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <unordered_map>

#include "base/error.h"
#include "base/hash.h"
#include "plan/passes.h"
#include "plan/views/regions.h"
#include "runtime/interruption.h"

namespace sessile::plan {
namespace {

using graph::Graph;
using graph::Node;
using graph::NodeId;

// Past these a tensor is stored rather than inlined, which bounds the size of a stage.
constexpr int kDeepestInlining = 48;
constexpr int kMostInlinedNodes = 192;
constexpr int64_t kMostComplexCoordinate = 48;
constexpr size_t kMostInlinedPieces = 8;

bool has_symbols(const Expr& expression) {
  bool found = false;
  visit_atoms(expression,
              [&](const Atom& atom) { found = found || atom->kind == AtomKind::symbol; });
  return found;
}

bool any_has_symbols(const std::vector<Expr>& expressions) {
  return std::ranges::any_of(expressions, has_symbols);
}

bool is_known_before_running(const Node& node) {
  if (node.as<graph::Parameter>() || node.as<graph::Result>() || node.as<graph::Extent>() ||
      node.as<graph::If>() || node.as<graph::While>() || any_has_symbols(node.type.shape)) {
    return false;
  }
  if (const auto* index = node.as<graph::Index>()) return !has_symbols(index->value);
  if (const auto* scatter = node.as<graph::Scatter>())
    return !any_has_symbols(scatter->coordinates);
  const auto* view = node.as<graph::View>();
  return view == nullptr || std::ranges::none_of(view->map, [](const Piece& piece) {
           return any_has_symbols(piece.guard) || any_has_symbols(piece.coordinates);
         });
}

int64_t size_of(const Node& node) { return estimate(element_count(node.type.shape)); }

/// How a node is read, by readers that are not themselves inlined views.
struct Demand {
  int readers = 0;
  bool is_repeated = false;  ///< Through a broadcast or overlapping windows.
  bool is_at_run_time = false;
  /// That of a reduction among the readers.
  Schedule reduction;
  bool must_be_stored = false;
  /// By anything but a run's lookups.
  bool is_read_whole = false;
};

std::string in_words(const Shape& shape) {
  std::vector<std::string> sizes;
  for (const Expr& size : shape) {
    if (size != 1) sizes.push_back(size.constant() ? to_string(size) : "?");
  }
  return sizes.empty() ? "1" : fmt::to_string(fmt::join(sizes, "x"));
}

/// Such as "float32 64x56x56 add over 64x3x3". Tuning records hold these, so they must not change.
std::string key_of(const Graph& graph, const Node& node) {
  std::string key = fmt::format("{} {}", name_of(node.type.element), in_words(node.type.shape));
  const auto* reduce = node.as<graph::Reduce>();
  if (reduce == nullptr) return key;
  const Shape& whole = graph[node.inputs[0]].type.shape;
  return fmt::format("{} {} over {}", key, name_of(reduce->operation),
                     in_words({whole.end() - reduce->count, whole.end()}));
}

class Inliner {
 public:
  Inliner(const Graph& graph, const Options& options)
      : graph_(graph),
        options_(options),
        buffers_(graph.size(), -1),
        is_constant_(graph.size()),
        should_store_(graph.size()),
        footprints_(graph.size()),
        served_(graph.size()),
        results_(graph.size()) {}

  Inlined run() && {
    find_constants();
    find_footprints();
    choose_stored_nodes();
    plan_.requirements = graph_.requirements();
    for (const NodeId parameter : graph_.parameters()) plan_.inputs.push_back(buffer_of(parameter));
    std::vector<Step> last;
    for (const graph::Output& output : graph_.outputs()) add_output(output, last);
    // Readers go first, since building their stages is what finds the tensors to store.
    std::map<std::pair<NodeId, NodeId>, std::vector<Step>> in_order;
    for (NodeId id = graph_.size() - 1; id >= 0; --id) {
      runtime::poll_for_interruption();
      if (std::vector<Step> steps = steps_of(id); !steps.empty())
        in_order[{due_[id], id}] = std::move(steps);
    }
    for (auto& [place, steps] : in_order) std::ranges::move(steps, std::back_inserter(plan_.steps));
    std::move(last.rbegin(), last.rend(), std::back_inserter(plan_.steps));
    return {std::move(plan_), std::move(buffers_)};
  }

 private:
  void find_constants() {
    for (NodeId id = 0; id < graph_.size(); ++id) {
      is_constant_[id] = is_known_before_running(graph_[id]) &&
                         std::ranges::all_of(graph_[id].inputs, [&](NodeId input) -> bool {
                           return is_constant_[input];
                         });
    }
  }

  void find_footprints() {
    for (NodeId id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      int64_t largest = 1;
      for (const NodeId input : node.inputs) largest = std::max(largest, footprints_[input]);
      const bool is_derived =
          node.as<graph::View>() || node.as<graph::Map>() || node.as<graph::Index>();
      footprints_[id] = is_derived ? std::min(largest, size_of(node)) : size_of(node);
    }
  }

  /// Such as all the terms of a contraction, which its gradient reads again.
  bool is_cheaper_to_recompute(NodeId id) const {
    constexpr int64_t kFewestElements = 1 << 18;
    constexpr int64_t kLeastGrowth = 16;
    return size_of(graph_[id]) >= kFewestElements &&
           size_of(graph_[id]) / kLeastGrowth >= footprints_[id];
  }

  /// An input less its channels' means, as in the gradient of a normalisation. Each reader loads
  /// as much from the input as it would from a copy.
  bool is_shifted_input(NodeId id) const {
    constexpr int64_t kLeastRepeats = 16;
    const Node& node = graph_[id];
    return node.as<graph::Map>()->operation == Operation::subtract &&
           footprints_[node.inputs[1]] <= size_of(node) / kLeastRepeats &&
           beneath_views(node.inputs[0]).as<graph::Parameter>() != nullptr;
  }

  const Node& beneath_views(NodeId id) const {
    while (graph_[id].as<graph::View>() && graph_[id].inputs.size() == 1) id = graph_[id].inputs[0];
    return graph_[id];
  }

  /// A view that picks among tensors or looks up indices, which is too slow to do again and again.
  bool is_costly_view(const Node& node) const {
    return std::ranges::count_if(node.inputs,
                                 [&](NodeId input) { return size_of(graph_[input]) > 1; }) > 1;
  }

  /// Padding by reflection or repetition, of a tensor with so few channels that a window's inner
  /// loop would run across the fold.
  static bool is_folded_signal(const Node& node) {
    constexpr int64_t kFewChannels = 8;
    const Coordinates& coordinates = std::get<graph::View>(node.primitive).map[0].coordinates;
    Coordinates straight = axis_variables(node.type.shape);
    for (const Expr& coordinate : coordinates) {
      visit_atoms(coordinate, [&](const Atom& atom) {
        if (atom->kind != AtomKind::minimum && atom->kind != AtomKind::maximum) return;
        std::erase_if(straight,
                      [&](const Expr& axis) { return depends_on(Expr::from_atom(atom), axis); });
      });
    }
    return straight.size() < node.type.shape.size() && !straight.empty() &&
           estimate(element_count(extents_of({straight.begin() + 1, straight.end()}))) <
               kFewChannels;
  }

  bool is_widening(NodeId id) const {
    const Node& node = graph_[id];
    const auto* map = node.as<graph::Map>();
    return (options_.convert_operands || is_constant_[id]) && map != nullptr &&
           map->operation == Operation::cast &&
           sessile::size_of(graph_[node.inputs[0]].type.element) <
               sessile::size_of(node.type.element);
  }

  /// Of two products that one stage reads, only one can take it as an epilogue. The other's results
  /// should then wait in memory rounded.
  bool rounds_a_sum(const Node& node) const {
    const auto is = [](const Node& of, Operation operation) {
      return of.as<graph::Map>() != nullptr && of.as<graph::Map>()->operation == operation;
    };
    if (!options_.convert_operands || !is(node, Operation::cast) ||
        !is_narrow_float(node.type.element))
      return false;
    const Node* sum = &graph_[node.inputs[0]];
    if (is(*sum, Operation::add)) sum = &graph_[sum->inputs[0]];
    return sum->as<graph::Reduce>() != nullptr;
  }

  /// Exporters scale the keys before their product. Storing that would copy a cache at each step.
  bool is_scaled_cache(const Node& node) const {
    const auto* map = node.as<graph::Map>();
    if (options_.donated.empty() || map == nullptr || map->operation != Operation::multiply ||
        footprints_[node.inputs[1]] != 1)
      return false;
    return beneath_views(node.inputs[0]).as<graph::Scatter>() != nullptr;
  }

  /// A table of embeddings stays in its codes, since a run needs few of its rows.
  static bool may_dequantize(const Node& node) {
    const Operation operation = std::get<graph::Map>(node.primitive).operation;
    return operation == Operation::cast || operation == Operation::subtract ||
           operation == Operation::multiply;
  }

  bool looks_up(const Node& node) const {
    const auto* view = node.as<graph::View>();
    return view != nullptr && view->map.size() == 1 &&
           std::ranges::any_of(node.inputs, [&](NodeId input) {
             return input != node.inputs[view->map[0].source] && !is_constant_[input];
           });
  }

  bool is_worth_storing(NodeId id, const Demand& demand) const {
    const Node& node = graph_[id];
    if (demand.must_be_stored) return true;
    if (!options_.virtual_tensors && graph_.is_moved(id) && !is_constant_[id]) return true;
    if (served_[id] && copies_for(served_[id]) == Copies::always) return true;
    if (const auto* view = node.as<graph::View>()) {
      return view->map.size() > kMostInlinedPieces ||
             (demand.is_repeated && (is_costly_view(node) || is_folded_signal(node)));
    }
    if (node.as<graph::Index>() || is_widening(id) || is_scaled_cache(node)) return false;
    if (!node.as<graph::Map>() || rounds_a_sum(node)) return true;
    if (is_constant_[id] && size_of(node) == 1) return false;
    if (is_constant_[id] && !demand.is_read_whole && may_dequantize(node)) return false;
    return (demand.readers > 1 && !is_cheaper_to_recompute(id) && !is_shifted_input(id)) ||
           demand.is_repeated || (is_constant_[id] && demand.is_at_run_time);
  }

  /// Whether a stage that inlines the node would load from `source`.
  bool would_load(NodeId id, NodeId source) const {
    std::set<NodeId> seen = {id};
    for (std::vector<NodeId> pending = {id}; !pending.empty() && seen.size() < kMostInlinedNodes;) {
      const Node& node = graph_[pending.back()];
      pending.pop_back();
      if (!node.as<graph::View>() && !node.as<graph::Map>()) continue;
      for (const NodeId input : node.inputs) {
        if (seen.insert(input).second) pending.push_back(input);
      }
    }
    return seen.contains(source);
  }

  void choose_stored_nodes() {
    std::vector<Demand> demands(graph_.size());
    // So that a loop updates in place, an update waits for its first reader, and small parts of its
    // base are set aside before that.
    std::set<NodeId> bases;
    for (NodeId id = 0; options_.is_in_loop && id < graph_.size(); ++id) {
      if (graph_[id].as<graph::Scatter>()) bases.insert(graph_[id].inputs[0]);
    }
    due_.assign(graph_.size(), graph_.size());
    for (const graph::Output& output : graph_.outputs())
      demands[output.node] = {.readers = 2, .is_at_run_time = true, .is_read_whole = true};
    for (NodeId id = graph_.size() - 1; id >= 0; --id) {
      const Node& node = graph_[id];
      if (demands[id].readers == 0 && !has_effect(node) && !defines_symbols(node)) continue;
      if (graph_.is_moved(id) && node.as<graph::View>() && !is_constant_[id])
        served_[id] = demands[id].reduction;
      if (!options_.is_in_loop || !node.as<graph::Scatter>()) due_[id] = id;
      for (const NodeId input : node.inputs) {
        due_[input] = std::min(due_[input], due_[id]);
        demands[id].must_be_stored |= node.as<graph::View>() && bases.contains(input) &&
                                      4 * size_of(node) <= size_of(graph_[input]);
      }
      should_store_[id] = is_worth_storing(id, demands[id]);
      // A donated tensor can be updated in place only once the updates have read what they need.
      if (node.as<graph::Scatter>() && !options_.donated.empty() &&
          would_load(node.inputs[1], node.inputs[0]))
        demands[node.inputs[1]].must_be_stored = true;
      // What a stored view picks from is stored too, so that the view is a pure copy.
      const int readers =
          node.as<graph::View>() && (is_costly_view(node) || !options_.virtual_tensors) ? 2 : 1;
      const Demand own = should_store_[id]
                             ? Demand{readers, false, !is_constant_[id],
                                      node.as<graph::Reduce>() ? schedule_of(id) : Schedule()}
                             : demands[id];
      const std::set<NodeId> inputs(node.inputs.begin(), node.inputs.end());
      // A fill value or a concatenation makes a view larger without repeating anything.
      const auto* view = node.as<graph::View>();
      const bool may_repeat = view != nullptr && !is_costly_view(node);
      for (const NodeId input : inputs) {
        Demand& demand = demands[input];
        demand.readers = std::min(demand.readers + own.readers, 2);
        demand.is_repeated |= own.is_repeated || (may_repeat && repeats(node, graph_[input]));
        demand.is_at_run_time |= own.is_at_run_time || !is_constant_[id];
        demand.is_read_whole |= !looks_up(node) && (should_store_[id] || own.is_read_whole);
        if (own.reduction) demand.reduction = own.reduction;
      }
    }
  }

  Schedule schedule_of(NodeId id) const {
    if (served_[id]) return served_[id];
    return is_constant_[id] ? Schedule() : Schedule(options_.choices, key_of(graph_, graph_[id]));
  }

  /// A strided convolution can read few elements of its input, yet each of those many times.
  static bool repeats(const Node& view, const Node& source) {
    if (size_of(view) > size_of(source)) return true;
    const Coordinates& coordinates = std::get<graph::View>(view.primitive).map[0].coordinates;
    return std::ranges::any_of(
        without_constants(axis_variables(view.type.shape)), [&](const Expr& axis) {
          return std::ranges::none_of(coordinates,
                                      [&](const Expr& index) { return depends_on(index, axis); });
        });
  }

  BufferId add_buffer(const graph::TensorType& type, Storage storage, std::string name) {
    return plan_.add({type.element, type.shape, storage, std::move(name), {}});
  }

  BufferId buffer_of(NodeId id) {
    if (buffers_[id] >= 0) return buffers_[id];
    const Node& node = graph_[id];
    if (const auto* result = node.as<graph::Result>()) {
      return buffers_[id] = results_of(node.inputs[0])[result->position];
    }
    buffers_[id] = add_buffer(node.type, is_constant_[id] ? Storage::prepared : Storage::workspace,
                              node.origin);
    Buffer& buffer = plan_.buffers.back();
    if (const auto* parameter = node.as<graph::Parameter>()) {
      buffer.storage = Storage::input;
      buffer.name = parameter->name;
    } else if (const auto* constant = node.as<graph::Constant>()) {
      buffer.storage = Storage::constant;
      buffer.constant = constant->value;
    }
    return buffers_[id];
  }

  std::vector<BufferId> buffers_of(const std::vector<NodeId>& ids) {
    std::vector<BufferId> buffers;
    buffers.reserve(ids.size());
    for (const NodeId id : ids) buffers.push_back(buffer_of(id));
    return buffers;
  }

  const std::vector<BufferId>& results_of(NodeId control) {
    const Node& node = graph_[control];
    const auto* branch = node.as<graph::If>();
    if (results_[control].empty()) {
      for (const auto& type :
           branch ? branch->results : std::get<graph::While>(node.primitive).results) {
        results_[control].push_back(add_buffer(type, Storage::result, node.origin));
      }
    }
    return results_[control];
  }

  static bool is_given(const Node& node) {
    return node.as<graph::Parameter>() || node.as<graph::Constant>() || node.as<graph::Result>();
  }

  void add_output(const graph::Output& output, std::vector<Step>& steps) {
    const Node& node = graph_[output.node];
    const BufferId buffer = add_buffer(node.type, Storage::output, output.name);
    plan_.outputs.push_back(buffer);
    if (!is_given(node) && !is_constant_[output.node] && buffers_[output.node] < 0) {
      buffers_[output.node] = buffer;
      return;
    }
    const Coordinates axes = fresh_axes(node.type.shape);
    const Scalar value = make_load(node.type.element, buffer_of(output.node), axes);
    add_stage(elementwise(buffer, axes, value, fmt::format("output \"{}\"", output.name)), steps);
  }

  static Coordinates fresh_axes(const Shape& shape) {
    Coordinates axes;
    for (const Expr& extent : shape) axes.push_back(fresh_variable(extent));
    return axes;
  }

  Stage elementwise(BufferId buffer, const Coordinates& axes, Scalar value,
                    const std::string& origin) {
    Stage stage;
    stage.variables = without_constants(axes);
    stage.stores = {{buffer, axes, std::move(value)}};
    origins_.push_back(origin);
    add_origins(stage, std::exchange(origins_, {}));
    return stage;
  }

  static void add_stage(Stage stage, std::vector<Step>& steps) {
    if (element_count(extents_of(stage.variables)) == 0) return;

    steps.emplace_back(Kernel{{}, {std::move(stage)}});
  }

  std::vector<Step> steps_of(NodeId id) {
    const Node& node = graph_[id];
    if (const auto* extent = node.as<graph::Extent>()) {
      return {ReadExtent{extent->symbol, buffer_of(node.inputs[0]), node.origin}};
    }
    if (!results_[id].empty() || defines_symbols(node) || has_effect(node))
      return {control_step(id)};
    if (buffers_[id] < 0 || is_given(node)) return {};
    known_.clear();
    std::vector<Step> steps;
    const Coordinates axes = fresh_axes(node.type.shape);
    if (node.as<graph::Reduce>() || node.as<graph::Scan>()) {
      add_stage(reduction(id, axes), steps);
    } else if (node.as<graph::Scatter>()) {
      add_stage(elementwise(buffers_[id], axes, value(node.inputs[0], axes, 0), node.origin),
                steps);
      if (element_count(graph_[node.inputs[1]].type.shape) != 0) add_stage(scatter(id), steps);
    } else {
      add_stage(elementwise(buffers_[id], axes, compute(id, axes, 0), node.origin), steps);
    }
    for (Step& step : steps) {
      Stage& stage = std::get<Kernel>(step).stages[0];
      stage.schedule = schedule_of(id);
      stage.serves_reduction = static_cast<bool>(served_[id]);
    }
    return steps;
  }

  /// A model may use the shape of a result and not its elements.
  static bool defines_symbols(const Node& node) {
    const auto is_open = [](const graph::TensorType& type) { return any_has_symbols(type.shape); };
    if (const auto* branch = node.as<graph::If>())
      return std::ranges::any_of(branch->results, is_open);
    const auto* loop = node.as<graph::While>();
    return loop != nullptr && std::ranges::any_of(loop->results, is_open);
  }

  Step control_step(NodeId id) {
    const Node& node = graph_[id];
    // Carried values are donated, so that a trip that updates a slice does not copy the whole.
    const auto nested = [&](const Graph& graph, bool is_in_loop, int first, size_t count) {
      Options options = options_;
      options.is_in_loop = is_in_loop;
      options.successors.clear();
      options.donated.resize(is_in_loop ? count : 0);
      std::iota(options.donated.begin(), options.donated.end(), first);
      return std::make_shared<Plan>(make_plan(graph, options));
    };
    if (const auto* branch = node.as<graph::If>()) {
      const auto side = [&](const Graph& graph) {
        return nested(graph, options_.is_in_loop, 0, graph.parameters().size());
      };
      return Branch{side(*branch->then_graph), side(*branch->else_graph), buffers_of(node.inputs),
                    results_of(id)};
    }
    const auto& loop = std::get<graph::While>(node.primitive);
    return Repeat{nested(*loop.body, true, 1, loop.carried), loop.carried, buffers_of(node.inputs),
                  results_of(id)};
  }

  Stage reduction(NodeId id, const Coordinates& axes) {
    const Node& node = graph_[id];
    const auto* reduce = node.as<graph::Reduce>();
    const Shape& whole = graph_[node.inputs[0]].type.shape;
    Coordinates all = axes;
    for (size_t axis = axes.size(); axis < whole.size(); ++axis)
      all.push_back(fresh_variable(whole[axis]));
    const auto first_reduced = all.end() - (reduce ? reduce->count : 1);
    const std::vector<Expr> reduced = without_constants({first_reduced, all.end()});
    const Scalar term = value(node.inputs[0], all, 0);
    if (reduced.empty()) return elementwise(buffers_[id], axes, term, node.origin);
    Stage stage = elementwise(buffers_[id], axes, make_reduced(node.type.element), node.origin);
    stage.variables = without_constants({all.begin(), first_reduced});
    stage.reduction = {reduce ? reduce->operation : std::get<graph::Scan>(node.primitive).operation,
                       reduced, term, reduce != nullptr && reduce->may_round};
    stage.is_sequential = reduce == nullptr;
    return stage;
  }

  Stage scatter(NodeId id) {
    const Node& node = graph_[id];
    const auto& primitive = std::get<graph::Scatter>(node.primitive);
    const Coordinates axes = fresh_axes(graph_[node.inputs[1]].type.shape);
    const Coordinates place = apply(node, primitive.coordinates, axes);
    Scalar update = value(node.inputs[1], axes, 0);
    const Scalar present = make_load(node.type.element, buffers_[id], place);
    if (primitive.combiner) {
      update = make_operation(*primitive.combiner, node.type.element, {present, update});
    } else if (primitive.is_masked) {
      update = make_operation(Operation::select, node.type.element,
                              {value(node.inputs[2], axes, 0), update, present});
    }
    Stage stage = elementwise(buffers_[id], place, update, node.origin);
    stage.is_sequential = true;
    stage.stores[0].is_update = true;
    stage.variables.clear();
    std::vector<Expr>& ordered = stage.reduction.emplace().variables;
    for (const Expr& axis : without_constants(axes)) {
      const bool cannot_collide = std::ranges::any_of(
          place, [&](const Expr& index) { return !(index - axis).has_variables(); });
      (cannot_collide ? stage.variables : ordered).push_back(axis);
    }
    return stage;
  }

  /// A node's expressions at the given coordinates, with its lookup tables stored.
  std::vector<Expr> apply(const Node& node, std::vector<Expr> expressions, const Coordinates& at) {
    Replacement replacement = [&](const AtomNode& atom) -> std::optional<Expr> {
      if (atom.kind == AtomKind::variable) return at[atom.number];
      if (atom.kind == AtomKind::symbol) return std::nullopt;
      return Expr::lookup(buffer_of(node.inputs[atom.number]), replace(atom.left, replacement),
                          atom.right);
    };
    for (Expr& expression : expressions) expression = replace(expression, replacement);
    return expressions;
  }

  /// One element of a node, as its reader sees it.
  Scalar value(NodeId id, const Coordinates& at, int depth) {
    const Node& node = graph_[id];
    if (element_count(node.type.shape) == 0) return make_literal({node.type.element, 0});
    if (const auto* constant = node.as<graph::Constant>();
        constant && constant->value.size() == 1) {
      return make_literal(constant->value.get(0));
    }
    uint64_t hash = id;
    for (const Expr& index : at) hash = mix(hash, index.hash());
    for (auto [entry, end] = known_.equal_range(hash); entry != end; ++entry) {
      if (entry->second.id == id && entry->second.at == at) return entry->second.value;
    }
    const bool is_too_much =
        depth > kDeepestInlining || (depth > 1 && known_.size() > kMostInlinedNodes) ||
        std::ranges::any_of(
            at, [](const Expr& index) { return index.complexity() > kMostComplexCoordinate; });
    const bool is_stored = should_store_[id] || is_given(node) ||
                           (is_too_much && !node.as<graph::Index>()) ||
                           (buffers_[id] >= 0 && node.as<graph::Map>());
    Scalar result =
        is_stored ? make_load(node.type.element, buffer_of(id), at) : compute(id, at, depth + 1);
    known_.emplace(hash, Known{id, at, result});
    return result;
  }

  Scalar compute(NodeId id, const Coordinates& at, int depth) {
    const Node& node = graph_[id];
    if (const auto* index = node.as<graph::Index>())
      return make_index(apply(node, {index->value}, at)[0]);
    Scalar result;
    if (const auto* map = node.as<graph::Map>()) {
      std::vector<Scalar> operands;
      operands.reserve(node.inputs.size());
      for (const NodeId input : node.inputs) operands.push_back(value(input, at, depth));
      result = make_operation(map->operation, node.type.element, std::move(operands));
    } else {
      result = through_view(node, at, depth);
    }
    // Operators share equal broadcasts, whose origin is then only the first of them.
    if (node.as<graph::Map>() || graph_.is_moved(id)) origins_.push_back(node.origin);
    return result;
  }

  Scalar through_view(const Node& node, const Coordinates& at, int depth) {
    std::vector<std::pair<Guard, Scalar>> cases;
    for (const Piece& piece : std::get<graph::View>(node.primitive).map) {
      const auto guard = simplify(apply(node, piece.guard, at));
      if (!guard) continue;
      cases.emplace_back(
          *guard, value(node.inputs[piece.source], apply(node, piece.coordinates, at), depth));
      if (guard->empty()) break;
    }
    return first_match(cases);
  }

  struct Known {
    NodeId id;
    Coordinates at;
    Scalar value;
  };

  const Graph& graph_;
  const Options& options_;
  Plan plan_;
  std::vector<BufferId> buffers_;
  std::vector<bool> is_constant_;
  std::vector<bool> should_store_;
  /// The node before which its steps run.
  std::vector<NodeId> due_;
  /// The size of the largest stored tensor that a node's elements follow from.
  std::vector<int64_t> footprints_;
  /// For a moved tensor, the schedule of a reduction that reads it.
  std::vector<Schedule> served_;
  std::vector<std::vector<BufferId>> results_;
  // These two belong to the stage that is being built.
  std::unordered_multimap<uint64_t, Known> known_;
  std::vector<std::string> origins_;
};

}  // namespace

Inlined inline_graph(const Graph& graph, const Options& options) {
  return Inliner(graph, options).run();
}

}  // namespace sessile::plan
