#include "ops/control_flow.h"

#include <limits>

#include "base/error.h"
#include "ops/movement.h"

namespace sessile::ops {
namespace {

using graph::TensorType;

Value parameter(Builder& builder, const TensorType& type) {
  graph::Graph& graph = builder.graph();
  return {builder, graph.parameter(fmt::format("argument{}", graph.parameters().size()), type)};
}

// Known values and views of a constant are copied into a nested graph, so that sizes stay known and
// weights are packed before running. The others are passed.

/// The views that lead from a constant to the value, after that constant. Nothing for other values.
std::vector<graph::NodeId> views_of_constant(const Value& value) {
  const graph::Graph& graph = value.builder().graph();
  std::vector<graph::NodeId> chain = {value.node()};
  while (graph[chain[0]].as<graph::View>() != nullptr && graph[chain[0]].inputs.size() == 1 &&
         fixed_sizes(graph[chain[0]].type.shape))
    chain.insert(chain.begin(), graph[chain[0]].inputs[0]);
  if (graph[chain[0]].as<graph::Constant>() == nullptr) chain.clear();
  return chain;
}

Value receive(Builder& builder, const Value& outer) {
  if (outer.is_known()) return outer.copy_to(builder);
  graph::NodeId copy = -1;
  for (const graph::NodeId id : views_of_constant(outer)) {
    graph::Node node = outer.builder().graph()[id];
    if (copy >= 0) node.inputs = {copy};
    copy = builder.graph().add(std::move(node));
  }
  return copy >= 0 ? Value(builder, copy) : parameter(builder, outer.type());
}

void receive(Builder& builder, const std::vector<Value>& outer, std::vector<Value>& arguments) {
  for (const Value& value : outer) arguments.push_back(receive(builder, value));
}

void pass(const std::vector<Value>& outer, std::vector<graph::NodeId>& inputs) {
  for (const Value& value : outer) {
    if (!value.is_known() && views_of_constant(value).empty()) inputs.push_back(value.node());
  }
}

std::shared_ptr<const graph::Graph> finish(Builder& builder, const std::vector<Value>& outputs) {
  graph::Graph& graph = builder.graph();
  for (const Value& output : outputs) {
    graph.output(fmt::format("result{}", graph.outputs().size()), output.node());
  }
  return std::make_shared<graph::Graph>(std::move(graph));
}

std::vector<Value> values_of(Builder& builder, const std::vector<graph::NodeId>& nodes) {
  std::vector<Value> values;
  values.reserve(nodes.size());
  for (const graph::NodeId node : nodes) values.emplace_back(builder, node);
  return values;
}

/// Whether the size means the same outside a graph whose own symbols start at `first_local`.
bool is_outer(const Expr& size, int first_local) {
  bool is_local = false;
  visit_atoms(size, [&](const Atom& atom) {
    is_local |= atom->kind == AtomKind::symbol && atom->number >= first_local;
  });
  return !is_local;
}

Expr new_size(Builder& builder) {
  return builder.new_symbol(fmt::format("size{}", builder.symbol_count()));
}

TensorType outer_type(Builder& builder, TensorType type, int first_local) {
  for (Expr& size : type.shape) {
    if (!is_outer(size, first_local)) size = new_size(builder);
  }
  return type;
}

Value typed_scalar(const Value& value, ElementType type, std::string_view role) {
  if (value.element() != type) {
    fail("expected {} for {}, found {}", name_of(type), role, describe(value));
  }
  return as_scalar(value);
}

/// The axes of each carried value whose size changes from trip to trip.
using Changes = std::vector<std::vector<bool>>;

/// Adds the changes that one trip shows, and says whether there were any new ones.
bool note_changes(const std::vector<Value>& arguments, const std::vector<Value>& outputs,
                  Changes& changes) {
  if (outputs.size() <= changes.size()) {
    fail("expected at least {} outputs of the body, found {}", changes.size() + 1, outputs.size());
  }
  bool has_new = false;
  for (size_t position = 0; position < changes.size(); ++position) {
    const Value& before = arguments[1 + position];
    const Value& after = outputs[1 + position];
    if (before.element() != after.element() || before.rank() != after.rank()) {
      fail("carried value {} changes from {} to {}: another type or rank is not supported",
           position, describe(before), describe(after));
    }
    for (int axis = 0; axis < before.rank(); ++axis) {
      if (before.size(axis) == after.size(axis) || changes[position][axis]) continue;
      changes[position][axis] = true;
      has_new = true;
    }
  }
  return has_new;
}

}  // namespace

std::optional<bool> decide(const Value& condition) {
  const auto constant = evaluate(typed_scalar(condition, ElementType::boolean, "the condition"));
  if (!constant) return std::nullopt;
  return constant->get(0).as_integer() != 0;
}

std::vector<Value> branch(const Value& condition, const std::vector<Value>& arguments,
                          const Body& then_body, const Body& else_body) {
  Builder& builder = condition.builder();
  if (const auto decided = decide(condition))
    return (*decided ? then_body : else_body)(builder, arguments);
  const int first_local = builder.symbol_count();
  const auto build = [&](Builder& nested, const Body& body) {
    std::vector<Value> received;
    receive(nested, arguments, received);
    return body(nested, received);
  };
  Builder then_builder(&builder);
  const std::vector<Value> first = build(then_builder, then_body);
  Builder else_builder(&builder);
  const std::vector<Value> second = build(else_builder, else_body);
  if (first.size() != second.size()) {
    fail("the branches have {} and {} outputs", first.size(), second.size());
  }
  std::vector<TensorType> results;
  for (size_t position = 0; position < first.size(); ++position) {
    const Value& one = first[position];
    const Value& other = second[position];
    if (one.element() != other.element() || one.rank() != other.rank()) {
      fail(
          "output {} is {} in one branch and {} in the other: a type or rank that only a run "
          "knows is not supported",
          position, describe(one), describe(other));
    }
    TensorType& type = results.emplace_back(one.type());
    for (int axis = 0; axis < one.rank(); ++axis) {
      Expr& size = type.shape[axis];
      if (size != other.size(axis) || !is_outer(size, first_local)) size = new_size(builder);
    }
  }
  std::vector<graph::NodeId> inputs = {as_scalar(condition).node()};
  pass(arguments, inputs);
  graph::If node{finish(then_builder, first), finish(else_builder, second), std::move(results)};
  return values_of(builder, builder.graph().branch(std::move(node), std::move(inputs)));
}

std::vector<Value> repeat(const Value& trips, const Value& start, const std::vector<Value>& carried,
                          const std::vector<Value>& invariants, const Body& body) {
  if (!trips && !start) fail("the loop has neither a trip count nor a condition");
  Builder& builder = (trips ? trips : start).builder();
  const Value limit = trips ? typed_scalar(trips, ElementType::int64, "the trip count")
                            : index_scalar(builder, std::numeric_limits<int64_t>::max());
  const Value begins = start ? typed_scalar(start, ElementType::boolean, "the condition")
                             : boolean_scalar(builder, true);
  const int first_local = builder.symbol_count();
  Changes changes;
  for (const Value& value : carried) changes.emplace_back(value.rank());

  std::optional<Builder> nested;
  std::vector<Value> arguments;
  std::vector<Value> outputs;
  do {
    builder.set_symbol_count(first_local);
    Builder& inner = nested.emplace(&builder);
    arguments = {parameter(inner, {ElementType::int64, {}})};
    for (size_t position = 0; position < carried.size(); ++position) {
      TensorType type = carried[position].type();
      for (size_t axis = 0; axis < type.shape.size(); ++axis) {
        if (changes[position][axis]) type.shape[axis] = new_size(inner);
      }
      arguments.push_back(parameter(inner, type));
    }
    receive(inner, invariants, arguments);
    outputs = body(inner, arguments);
  } while (note_changes(arguments, outputs, changes));
  outputs[0] = typed_scalar(outputs[0], ElementType::boolean, "the body's condition");

  const bool runs_out = limit.is_known() && limit.content(0).offset() <= kLargestTensorElements &&
                        decide(begins) == true && decide(outputs[0]) == true;
  std::optional<Expr> count;
  std::vector<TensorType> results;
  for (size_t position = 1; position < outputs.size(); ++position) {
    if (position <= carried.size()) {
      results.push_back(outer_type(builder, arguments[position].type(), first_local));
      continue;
    }
    if (!count) count = runs_out ? maximum(limit.content(0), 0) : new_size(builder);
    results.push_back(outer_type(builder, outputs[position].type(), first_local));
    results.back().shape = join({*count}, results.back().shape);
    check_limits(results.back().shape);
  }
  std::vector<graph::NodeId> inputs = {limit.node(), begins.node()};
  for (const Value& value : carried) inputs.push_back(value.node());
  pass(invariants, inputs);
  graph::While node{finish(*nested, outputs), static_cast<int>(carried.size()), std::move(results)};
  return values_of(builder, builder.graph().repeat(std::move(node), std::move(inputs)));
}

}  // namespace sessile::ops
