#include "backend/isa/compiler/select/rewriting.h"

#include "ops/elementwise.h"
#include "ops/movement.h"

namespace sessile::isa {
namespace {

using ops::Value;

bool matches(const graph::Graph& formula, NodeId own, const Terms& terms, NodeId id,
             std::map<NodeId, NodeId>& bound) {
  const graph::Node& pattern = formula[own];
  const graph::Node& node = terms.graph()[id];
  if (pattern.type.element != node.type.element) return false;
  if (pattern.as<graph::Parameter>() != nullptr)
    return bound.try_emplace(own, id).first->second == id;
  if (const auto* constant = pattern.as<graph::Constant>())
    return terms.uniform(id) == constant->value.get(0);
  if (node.as<graph::Map>() == nullptr ||
      node.as<graph::Map>()->operation != pattern.as<graph::Map>()->operation)
    return false;
  for (size_t position = 0; position < node.inputs.size(); ++position) {
    if (!matches(formula, pattern.inputs[position], terms, node.inputs[position], bound))
      return false;
  }
  return true;
}

Value instantiate(const graph::Graph& formula, const std::vector<Value>& arguments,
                  const Shape& shape) {
  ops::Builder& builder = arguments[0].builder();
  std::vector<NodeId> copies;
  auto argument = arguments.begin();
  for (NodeId id = 0; id < formula.size(); ++id) {
    graph::Node node = formula[id];
    for (NodeId& input : node.inputs) input = copies[input];
    node.type.shape = shape;
    node.origin = builder.origin();
    if (const auto* constant = node.as<graph::Constant>()) {
      copies.push_back(broadcast_to(Value(builder, constant->value), shape).node());
    } else {
      copies.push_back(node.as<graph::Parameter>() != nullptr
                           ? argument++->node()
                           : builder.graph().add(std::move(node)));
    }
  }
  return {builder, copies[formula.outputs()[0].node]};
}

/// These change at most the sign of a zero.
class Identities {
 public:
  Identities(const Repertoire& repertoire, const Terms& terms, ElementType type)
      : repertoire_(repertoire), terms_(terms), type_(type) {}

  Value respell(Operation operation, const std::vector<Value>& operands,
                const graph::Node& node) const {
    using enum Operation;
    if (has(operation) || type_ == ElementType::boolean) return {};
    const Value& first = operands[0];
    const Value& last = operands.back();
    if (operation == multiply_add && has(multiply) && has(add)) return first * operands[1] + last;
    if (operation == subtract && has(add) && terms_.is_constant(node.inputs[1]))
      return first + -last;
    if (!has(negate) && !has(multiply) && !has(subtract)) return {};
    if (operation == negate) return negated(first);
    if (operation == subtract && has(add)) return first + negated(last);
    if (operation == add && has(subtract)) return first - negated(last);
    if (operation == absolute && has(maximum) && !is_unsigned_integer(type_))
      return ops::maximum(first, negated(first));
    const Operation opposite = operation == minimum ? maximum : minimum;
    if ((operation == minimum || operation == maximum) && has(opposite) && is_float(type_))
      return negated(ops::map(opposite, {negated(first), negated(last)}));
    return {};
  }

 private:
  bool has(Operation operation) const {
    return repertoire_.has(operation, type_) ||
           (is_narrow_float(type_) && repertoire_.has(operation, ElementType::float32));
  }

  Value negated(const Value& value) const {
    if (has(Operation::negate)) return -value;
    if (!has(Operation::multiply)) return 0.0 - value;
    return value * ops::scalar(value.builder(), is_float(type_) ? Literal::from_double(type_, -1)
                                                                : Literal::from_integer(type_, -1));
  }

  const Repertoire& repertoire_;
  const Terms& terms_;
  ElementType type_;
};

}  // namespace

graph::Graph rewrite_nodes(const graph::Graph& source, const Rewrite& rewrite) {
  ops::Builder builder;
  graph::Graph& result = builder.graph();
  std::vector<NodeId> copies;
  for (NodeId id = 0; id < source.size(); ++id) {
    graph::Node node = source[id];
    builder.set_origin(node.origin);
    if (const auto* parameter = node.as<graph::Parameter>()) {
      copies.push_back(result.parameter(parameter->name, node.type));
    } else if (const Value other =
                   ops::fixed_sizes(node.type.shape) ? rewrite(builder, id, copies) : Value()) {
      copies.push_back(other.node());
    } else {
      for (NodeId& input : node.inputs) input = copies[input];
      copies.push_back(result.add(std::move(node)));
    }
  }
  for (const auto& [condition, message] : source.requirements()) result.require(condition, message);
  for (const auto& [name, node] : source.outputs()) result.output(name, copies[node]);
  return std::move(result);
}

graph::Graph apply_approximations(const graph::Graph& graph, const std::vector<Rule>& rules) {
  if (rules.empty()) return graph;
  const Terms terms(graph);
  return rewrite_nodes(graph, [&](ops::Builder& builder, NodeId id,
                                  const std::vector<NodeId>& copies) {
    for (const auto& [before, after] : rules) {
      std::map<NodeId, NodeId> bound;
      if (terms.is_constant(id) || !matches(before, before.outputs()[0].node, terms, id, bound) ||
          bound.empty() || bound.size() != before.parameters().size())
        continue;
      std::vector<Value> arguments;
      for (const NodeId parameter : before.parameters())
        arguments.emplace_back(builder, copies[bound[parameter]]);
      return instantiate(after, arguments, graph[id].type.shape);
    }
    return Value();
  });
}

graph::Graph apply_identities(const graph::Graph& graph, const Repertoire& repertoire) {
  const Terms terms(graph);
  return rewrite_nodes(graph, [&](ops::Builder& builder, NodeId id,
                                  const std::vector<NodeId>& copies) {
    const graph::Node& node = graph[id];
    const auto* map = node.as<graph::Map>();
    if (map == nullptr || terms.is_constant(id) || !repertoire.gives(node.type.element) ||
        terms.skip({id, axis_variables(node.type.shape)}))
      return Value();
    std::vector<Value> operands;
    for (const NodeId input : node.inputs) operands.emplace_back(builder, copies[input]);
    return Identities(repertoire, terms, node.type.element).respell(map->operation, operands, node);
  });
}

}  // namespace sessile::isa
