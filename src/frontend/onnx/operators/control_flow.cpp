#include "ops/control_flow.h"

#include <algorithm>
#include <set>
#include <span>

#include "frontend/onnx/operators/control_flow.h"
#include "frontend/onnx/operators/random.h"
#include "frontend/onnx/registry.h"
#include "frontend/onnx/scope.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"

namespace sessile::onnx {
namespace {

using namespace ops;

Operands operands_of(const std::vector<Value>& values) { return {values.begin(), values.end()}; }

Operands translate_with(Scope& scope, const GraphMessage& graph, const Operands& inputs) {
  if (graph.inputs.size() != inputs.size()) {
    fail("expected a graph with {} inputs, found one with {}", inputs.size(), graph.inputs.size());
  }
  for (size_t position = 0; position < inputs.size(); ++position) {
    scope.define(graph.inputs[position].name, inputs[position]);
  }
  return scope.translate(graph);
}

/// Translates a graph as part of the node's own.
Operands inline_graph(Call& call, const GraphMessage& graph, const Operands& inputs) {
  Scope scope(call.scope(), call.builder());
  return translate_with(scope, graph, inputs);
}

/// The tensors that the node's graphs read from outside, sequences laid end to end, and then the
/// keys for any random numbers.
std::vector<Value> captured_values(Call& call) {
  std::vector<Value> values;
  for (const std::string_view name : call.node().captures) {
    const Operand operand = call.scope().find(name);
    if (operand.tensor) values.push_back(operand.tensor);
    if (operand.sequence)
      values.insert(values.end(), operand.sequence->begin(), operand.sequence->end());
  }
  if (!call.scope().draws(call.node())) return values;
  values.insert(values.end(), {random_key(call.scope(), false), random_key(call.scope(), true)});
  return values;
}

/// Translates a graph with its own builder, in which `captured` stand for the captured values.
Operands nest_graph(Call& call, Builder& builder, const GraphMessage& graph, const Operands& inputs,
                    std::span<const Value> captured, const Value& trip = {}) {
  Scope captures(call.scope(), builder);
  auto next = captured.begin();
  for (const std::string_view name : call.node().captures) {
    Operand outer = call.scope().find(name);
    if (outer.tensor) outer.tensor = *next++;
    if (outer.tensor) captures.define(name, outer);
    if (outer.sequence) {
      captures.define(name, Operand::of_sequence({next, next + std::ssize(*outer.sequence)}));
      next += std::ssize(*outer.sequence);
    }
  }
  for (; next != captured.end(); ++next)
    captures.random_keys().push_back(trip ? key_for_trip(*next, trip) : *next);
  return translate_with(captures, graph, inputs);
}

Operands if_operator(Call& call) {
  const GraphMessage& then_graph = call.graph("then_branch");
  const GraphMessage& else_graph = call.graph("else_branch");
  if (const auto decided = decide(call.input(0))) {
    return inline_graph(call, *decided ? then_graph : else_graph, {});
  }
  const auto body_of = [&](const GraphMessage& graph) {
    return [&](Builder& builder, const std::vector<Value>& arguments) {
      return tensors_of(nest_graph(call, builder, graph, {}, arguments));
    };
  };
  try {
    return operands_of(
        branch(call.input(0), captured_values(call), body_of(then_graph), body_of(else_graph)));
  } catch (const Error& error) {
    // The branches may differ in rank, or one may not fit the shapes.
    const Expr flag = is_less(0, expressions_of(cast(call.input(0), ElementType::int64))[0]);
    return inline_graph(call, call.scope().ask({flag, {}, error.what()}) ? then_graph : else_graph,
                        {});
  }
}

/// The trip number and the condition, with the ranks that the body declares for them.
Operands loop_inputs(const GraphMessage& body, const Value& trip) {
  Operands inputs = {trip, boolean_scalar(trip.builder(), true)};
  for (size_t position = 0; position < std::min(inputs.size(), body.inputs.size()); ++position) {
    const auto& shape = body.inputs[position].shape;
    if (shape) inputs[position] = reshape(inputs[position].tensor, Shape(shape->size(), 1));
  }
  return inputs;
}

/// Spells out a loop, so that the sequences that it carries need no place in the graph.
Operands unroll(Call& call, const GraphMessage& body, Operands carried) {
  constexpr int64_t kMostTrips = 4096;
  const int64_t trips = call.optional_input(0)
                            ? call.constant_integer(0, "the trip count of a loop over sequences")
                            : INT64_MAX;
  Value condition = call.optional_input(1);
  std::vector<std::vector<Value>> stacks(body.outputs.size() - 1 - carried.size());
  for (int64_t trip = 0; trip < trips; ++trip) {
    const std::optional<bool> goes_on = condition ? decide(condition) : true;
    if (!goes_on) fail("a sequence whose length only a run knows is not supported");
    if (!*goes_on) break;
    if (trip == kMostTrips && trips > kMostNodes)
      fail("a loop over sequences goes on for more than the limit of {} trips", kMostTrips);
    Operands inputs = loop_inputs(body, index_scalar(call.builder(), trip));
    inputs.insert(inputs.end(), carried.begin(), carried.end());
    const Operands outputs = inline_graph(call, body, inputs);
    auto next = outputs.begin();
    condition = tensors_of({*next++})[0];
    for (Operand& operand : carried) operand = *next++;
    for (std::vector<Value>& stack : stacks)
      stack.push_back(unsqueeze(tensors_of({*next++})[0], {0}));
  }
  for (const std::vector<Value>& stack : stacks) {
    carried.emplace_back(stack.empty() ? Value() : concatenate(stack, 0));
  }
  return carried;
}

/// Whether all that the body does with a carried sequence is to append one tensor.
bool only_appends(const GraphMessage& body, size_t position) {
  if (body.inputs.size() <= 2 + position) return false;
  std::string_view name = body.inputs[2 + position].name;
  std::set<std::string_view> versions = {name};
  int appended = 0;
  const auto is_version = [&](std::string_view each) { return versions.contains(each); };
  for (const NodeMessage& node : body.nodes) {
    if (std::ranges::any_of(node.captures, is_version)) return false;
    if (std::ranges::none_of(node.inputs, is_version)) continue;
    const bool appends =
        node.type == "SequenceInsert" && (node.inputs.size() == 2 || node.inputs.back().empty());
    if ((!appends && node.type != "Identity") || node.inputs[0] != name || node.outputs.empty())
      return false;
    appended += appends ? 1 : 0;
    versions.insert(name = node.outputs[0]);
  }
  return appended == 1 && body.outputs[1 + position].name == name;
}

/// What the body appends to a carried sequence is stacked, like its other outputs.
Operands run_loop(Call& call, const GraphMessage& body, const Operands& carried) {
  Operands states = carried;
  std::erase_if(states, [](const Operand& each) { return each.sequence != nullptr; });
  // For each result of the node, its position among those of the loop.
  std::vector<size_t> places(body.outputs.size() - 1);
  size_t next_state = 0;
  size_t next_stack = states.size();
  const auto is_sequence = [&](size_t position) {
    return position < carried.size() && carried[position].sequence != nullptr;
  };
  for (size_t position = 0; position < places.size(); ++position)
    places[position] =
        position < carried.size() && !is_sequence(position) ? next_state++ : next_stack++;

  const auto trip = [&](Builder& builder, const std::vector<Value>& arguments) {
    Operands inputs = loop_inputs(body, arguments[0]);
    for (size_t position = 0; position < carried.size(); ++position) {
      inputs.push_back(is_sequence(position) ? Operand::of_sequence({})
                                             : Operand(arguments[1 + places[position]]));
    }
    const Operands outputs = nest_graph(
        call, builder, body, inputs, std::span(arguments).subspan(1 + states.size()), arguments[0]);
    Operands arranged = outputs;
    for (size_t position = 0; position < places.size(); ++position) {
      const Operand& output = outputs[1 + position];
      arranged[1 + places[position]] = is_sequence(position) ? output.sequence->front() : output;
    }
    return tensors_of(arranged);
  };
  const Value start = call.optional_input(1);
  const std::vector<Value> values =
      repeat(call.optional_input(0), start ? start : boolean_scalar(call.builder(), true),
             tensors_of(states), captured_values(call), trip);
  Operands results;
  for (size_t position = 0; position < places.size(); ++position) {
    Value value = values[places[position]];
    if (is_sequence(position) && !carried[position].sequence->empty())
      value = concatenate({stacked(*carried[position].sequence), value}, 0);
    results.push_back(is_sequence(position) ? Operand::of_stack(value) : value);
  }
  return results;
}

Operands loop(Call& call) {
  const GraphMessage& body = call.graph("body");
  Operands carried;
  for (int position = 2; position < call.input_count(); ++position) {
    carried.push_back(call.operand(position));
  }
  if (body.outputs.size() <= carried.size()) {
    fail("expected at least {} outputs of the body, found {}", carried.size() + 1,
         body.outputs.size());
  }
  bool has_sequences = false;
  bool can_stack = true;
  for (size_t position = 0; position < carried.size(); ++position) {
    if (carried[position].tensor) continue;
    has_sequences = true;
    can_stack = can_stack && carried[position].sequence && only_appends(body, position);
  }
  try {
    if (has_sequences) return unroll(call, body, carried);
  } catch (const Error&) {
    if (!can_stack) throw;
  }
  return run_loop(call, body, carried);
}

/// An attribute with a number for each scanned input or output.
std::vector<int64_t> scan_settings(Call& call, std::string_view name, size_t count) {
  std::vector<int64_t> values = call.integers(name, std::vector<int64_t>(count));
  if (values.size() != count) fail("expected {} {}, found {}", count, name, values.size());
  return values;
}

Operands scan_operator(Call& call) {
  if (call.opset() < 9) fail("the batched form of opset 8 is not supported");
  const GraphMessage& body = call.graph("body");
  std::vector<Value> states = call.all_inputs();
  const int64_t scanned = call.integer("num_scan_inputs");
  if (scanned < 1 || scanned > call.input_count()) {
    fail("expected num_scan_inputs in [1, {}], found {}", call.input_count(), scanned);
  }
  std::vector<Value> invariants(states.end() - scanned, states.end());
  states.resize(states.size() - scanned);
  const std::vector<int64_t> axes = scan_settings(call, "scan_input_axes", scanned);
  const std::vector<int64_t> directions = scan_settings(call, "scan_input_directions", scanned);
  for (int64_t position = 0; position < scanned; ++position) {
    Value& input = invariants[position];
    input = move_axis(input, normalize_axis(axes[position], input.rank()), 0);
    if (directions[position] != 0) input = reverse(input, 0);
    call.builder().unify(invariants[0].size(0), input.size(0), "the lengths of the scanned inputs");
  }
  const Value trips = index_scalar(call.builder(), invariants[0].size(0));
  for (const Value& value : captured_values(call)) invariants.push_back(value);

  const auto trip = [&](Builder& builder, const std::vector<Value>& arguments) {
    Operands inputs(arguments.begin() + 1, arguments.begin() + 1 + call.input_count());
    for (size_t position = states.size(); position < inputs.size(); ++position) {
      inputs[position] = gather(inputs[position].tensor, arguments[0], 0);
    }
    std::vector<Value> outputs =
        tensors_of(nest_graph(call, builder, body, inputs,
                              std::span(arguments).subspan(1 + call.input_count()), arguments[0]));
    outputs.insert(outputs.begin(), boolean_scalar(builder, true));
    return outputs;
  };
  std::vector<Value> results = repeat(trips, {}, states, invariants, trip);
  const size_t stacks = results.size() - states.size();
  const std::vector<int64_t> stack_axes = scan_settings(call, "scan_output_axes", stacks);
  const std::vector<int64_t> stack_directions =
      scan_settings(call, "scan_output_directions", stacks);
  for (size_t position = 0; position < stacks; ++position) {
    Value& stack = results[states.size() + position];
    if (stack_directions[position] != 0) stack = reverse(stack, 0);
    stack = move_axis(stack, 0, normalize_axis(stack_axes[position], stack.rank()));
  }
  return operands_of(results);
}

Operands sequence_map(Call& call) {
  const GraphMessage& body = call.graph("body");
  const size_t length = call.sequence_input(0).size();
  std::vector<std::vector<Value>> results(body.outputs.size());
  Operands inputs;
  for (int position = 0; position < call.input_count(); ++position) {
    const auto& sequence = inputs.emplace_back(call.operand(position)).sequence;
    if (sequence && sequence->size() != length)
      fail("expected sequences of {} tensors, found one of {}", length, sequence->size());
  }
  for (size_t index = 0; index < length; ++index) {
    Operands arguments;
    for (const Operand& input : inputs)
      arguments.push_back(input.sequence ? (*input.sequence)[index] : input);
    const std::vector<Value> outputs = tensors_of(inline_graph(call, body, arguments));
    for (size_t position = 0; position < results.size(); ++position)
      results[position].push_back(outputs[position]);
  }
  Operands sequences;
  for (std::vector<Value>& result : results)
    sequences.push_back(Operand::of_sequence(std::move(result)));
  return sequences;
}

}  // namespace

Value apply_graph(Call& call, std::string_view name, const Value& input) {
  const std::vector<Value> outputs = tensors_of(inline_graph(call, call.graph(name), {input}));
  if (outputs.size() != 1) fail("expected one output of {}, found {}", name, outputs.size());
  return conform(outputs[0], input.shape(), name);
}

void add_control_flow(Registry& registry) {
  registry.add_general("SequenceMap", sequence_map);
  registry.add_general("If", if_operator);
  registry.add_general("Loop", loop);
  registry.add_general("Scan", scan_operator);
}

}  // namespace sessile::onnx
