#include "autodiff/gradient.h"

#include <algorithm>
#include <map>
#include <set>

#include "autodiff/rules.h"
#include "base/error.h"
#include "graph/copy.h"
#include "ops/elementwise.h"
#include "ops/movement.h"

namespace sessile::autodiff {
namespace {

using graph::Graph;
using graph::Node;
using graph::NodeId;

bool is_control(const Node& node) {
  return node.as<graph::If>() != nullptr || node.as<graph::While>() != nullptr;
}

bool selects(Operation operation) {
  return operation == Operation::select || operation == Operation::minimum ||
         operation == Operation::maximum;
}

/// One sweep, from the outputs of a graph to its parameters.
class Sweep {
 public:
  Sweep(const Graph& source, const Values& arguments, const std::vector<bool>& is_wanted,
        const std::map<NodeId, NodeId>& known)
      : source_(source),
        builder_(arguments.at(0).builder()),
        copies_(copy_into(builder_.graph(), source, nodes_of(arguments), known)),
        states_(source.size()) {
    for (size_t position = 0; position < arguments.size(); ++position)
      states_[source.parameters()[position]].is_active = is_wanted[position];
    for (NodeId id = 0; id < source.size(); ++id) {
      const Node& node = source[id];
      if (!is_control(node) && !is_float(node.type.element)) continue;
      for (const NodeId input : node.inputs) states_[id].is_active |= states_[input].is_active;
    }
  }

  void add(NodeId id, const Value& cotangent) {
    if (!cotangent || !states_[id].is_active) return;
    Value& sum = states_[id].cotangent;
    const Value term = with_shape(cotangent, source_[id].type.shape);
    sum = sum ? accumulated(sum, term) : term;
  }

  void run() {
    const std::string outer_origin = builder_.origin();
    for (NodeId id = source_.size() - 1; id >= 0; --id) {
      const Node& node = source_[id];
      if (!states_[id].is_active || node.inputs.empty()) continue;
      builder_.set_origin("gradient of " + node.origin);
      try {
        visit(id);
      } catch (const Error& error) {
        fail("{}: {}", builder_.origin(), error.what());
      }
    }
    builder_.set_origin(outer_origin);
  }

  const Value& cotangent_of(NodeId id) const { return states_[id].cotangent; }

 private:
  struct State {
    /// Whether it depends on a wanted parameter.
    bool is_active = false;
    bool is_masked = false;
    Value cotangent;
    /// Further terms of a view's cotangent, each as two factors.
    std::vector<Values> products;
    /// For control flow, the cotangents of its results.
    Values results;
  };

  void visit(NodeId id) {
    const Node& node = source_[id];
    const State state = std::move(states_[id]);
    if (!state.cotangent && state.products.empty() && state.results.empty()) return;
    if (const auto* result = node.as<graph::Result>()) {
      Values& results = states_[node.inputs[0]].results;
      results.resize(std::max<size_t>(results.size(), result->position + 1));
      results[result->position] = state.cotangent;
      return;
    }
    Application applied{{}, {builder_, copies_[id]}, {}};
    for (const NodeId input : node.inputs) {
      applied.inputs.emplace_back(builder_, copies_[input]);
      applied.is_wanted.push_back(states_[input].is_active);
    }
    const auto hand_on = [&](const Values& cotangents) {
      for (size_t position = 0; position < cotangents.size(); ++position)
        add(node.inputs[position], cotangents[position]);
    };
    if (const auto* map = node.as<graph::Map>()) {
      prepare_map(node, state, applied);
      hand_on(through_map(map->operation, applied, state.cotangent, state.is_masked));
    } else if (const auto* view = node.as<graph::View>()) {
      if (state.cotangent) hand_on(through_view(view->map, applied, {state.cotangent}));
      for (const Values& factors : state.products)
        hand_on(through_view(view->map, applied, factors));
    } else if (const auto* reduce = node.as<graph::Reduce>()) {
      hand_on(through_reduce(*reduce, applied, state.cotangent));
    } else if (const auto* scan = node.as<graph::Scan>()) {
      hand_on(through_scan(scan->operation, applied, state.cotangent));
    } else if (const auto* scatter = node.as<graph::Scatter>()) {
      hand_on(through_scatter(*scatter, applied, state.cotangent));
    } else if (const auto* branch = node.as<graph::If>()) {
      hand_on(through_branch(*branch, applied, state.results));
    } else {
      hand_on(through_loop(std::get<graph::While>(node.primitive), applied, state.results));
    }
  }

  /// Marks what a selection may discard, and leaves products with views to the views' rule.
  void prepare_map(const Node& node, const State& state, Application& applied) {
    const Operation operation = node.as<graph::Map>()->operation;
    for (size_t position = 0; position < node.inputs.size(); ++position) {
      State& input = states_[node.inputs[position]];
      input.is_masked |= state.is_masked || selects(operation);
      if (operation == Operation::multiply && input.is_active && !state.is_masked &&
          source_[node.inputs[position]].as<graph::View>() != nullptr) {
        input.products.push_back({state.cotangent, applied.inputs[1 - position]});
        applied.is_wanted[position] = false;
      }
    }
  }

  const Graph& source_;
  ops::Builder& builder_;
  std::vector<NodeId> copies_;
  std::vector<State> states_;
};

/// A size that depends on data is a new symbol, which must turn out equal.
Value cotangent_parameter(ops::Builder& builder, const std::string& name,
                          const graph::TensorType& type, const std::set<int>& given_symbols) {
  graph::TensorType declared = type;
  builder.set_origin(fmt::format("input \"{}\"", name));
  for (size_t axis = 0; axis < type.shape.size(); ++axis) {
    bool is_given = true;
    visit_atoms(type.shape[axis], [&](const Atom& atom) {
      is_given &= atom->kind != AtomKind::symbol || given_symbols.contains(atom->number);
    });
    if (is_given) continue;
    declared.shape[axis] = builder.new_symbol(fmt::format("{}[{}]", name, axis));
    builder.unify(type.shape[axis], declared.shape[axis],
                  "the sizes of an output and of its cotangent");
  }
  return {builder, builder.graph().parameter(name, declared)};
}

/// If the term adds slices to zeros, the same on top of `total`.
Value rebased(const Value& term, const Value& total, int depth = 0) {
  constexpr int kDeepest = 16;
  ops::Builder& builder = total.builder();
  Node node = builder.graph()[term.node()];
  const auto* scatter = node.as<graph::Scatter>();
  if (scatter == nullptr || scatter->combiner != Operation::add || node.type != total.type() ||
      depth == kDeepest)
    return {};
  const Value base(builder, node.inputs[0]);
  const auto uniform = ops::uniform_element(base);
  const Value below = uniform && uniform->bits == 0 ? total : rebased(base, total, depth + 1);
  if (!below) return {};
  node.inputs[0] = below.node();
  return {builder, builder.graph().add(std::move(node))};
}

}  // namespace

Value accumulated(const Value& total, const Value& term) {
  if (Value sum = rebased(term, total)) return sum;
  if (Value sum = rebased(total, term)) return sum;
  return total + term;
}

Value zeros_like(const Value& value) {
  return ops::plain_view(scalar_like(value, 0), value.shape(), {});
}

Value with_shape(const Value& value, const Shape& shape) {
  return value.shape() == shape ? value : ops::plain_view(value, shape, axis_variables(shape));
}

Values backpropagate(const Graph& source, const Values& arguments,
                     const std::vector<bool>& is_wanted, const Values& cotangents,
                     const std::map<NodeId, NodeId>& known) {
  Sweep sweep(source, arguments, is_wanted, known);
  for (size_t position = 0; position < cotangents.size(); ++position)
    sweep.add(source.outputs()[position].node, cotangents[position]);
  sweep.run();
  Values results(arguments.size());
  for (size_t position = 0; position < arguments.size(); ++position) {
    if (!is_wanted[position]) continue;
    const Value& cotangent = sweep.cotangent_of(source.parameters()[position]);
    results[position] = cotangent ? cotangent : zeros_like(arguments[position]);
  }
  return results;
}

Value pull_back(const Value& argument, const Values& others,
                const std::function<Value(const Values&)>& function, const Value& cotangent) {
  ops::Builder inner(&argument.builder());
  Values arguments = others;
  arguments.insert(arguments.begin(), argument);
  Values parameters;
  for (const Value& each : arguments)
    parameters.emplace_back(inner, inner.graph().parameter("argument", each.type()));
  const Value result = function(parameters);
  inner.graph().output("result", result.node());
  std::vector<bool> is_wanted(arguments.size());
  is_wanted[0] = true;
  const Value fitted = ops::broadcast_to(ops::cast(cotangent, result.element()), result.shape());
  return backpropagate(inner.graph(), arguments, is_wanted, {fitted})[0];
}

Graph differentiate(const Graph& source, const Request& request) {
  ops::Builder builder;
  builder.set_symbol_count(count_symbols(source));
  Values arguments;
  std::map<std::string, size_t> positions;
  std::set<int> given_symbols;
  for (const NodeId parameter : source.parameters()) {
    const Node& node = source[parameter];
    const std::string& name = node.as<graph::Parameter>()->name;
    positions[name] = arguments.size();
    arguments.emplace_back(builder, builder.graph().parameter(name, node.type));
    for (const Expr& size : node.type.shape) {
      if (const AtomNode* symbol = size.atom()) given_symbols.insert(symbol->number);
    }
  }
  std::vector<bool> is_wanted(arguments.size());
  for (const std::string& name : request.parameters) {
    const size_t position = positions.at(name);
    if (!is_float(arguments[position].element())) {
      fail("cannot differentiate by \"{}\": expected floats, found {}", name,
           describe(arguments[position]));
    }
    is_wanted[position] = true;
  }
  Values cotangents;
  for (const graph::Output& output : source.outputs()) {
    cotangents.push_back(cotangent_parameter(builder, request.cotangents.at(cotangents.size()),
                                             source[output.node].type, given_symbols));
  }
  const Values gradients = backpropagate(source, arguments, is_wanted, cotangents);
  for (size_t position = 0; position < request.parameters.size(); ++position) {
    builder.graph().output(request.gradients.at(position),
                           gradients[positions.at(request.parameters[position])].node());
  }
  return std::move(builder.graph());
}

}  // namespace sessile::autodiff
