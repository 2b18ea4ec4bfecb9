#include "frontend/onnx/scope.h"

#include <algorithm>

#include "frontend/onnx/operators/random.h"
#include "frontend/onnx/registry.h"
#include "ops/movement.h"

namespace sessile::onnx {
namespace {

std::string origin_of(const NodeMessage& node) {
  const bool is_unnamed = node.name.empty() && !node.outputs.empty();
  return fmt::format("{} \"{}\"", node.type, is_unnamed ? node.outputs[0] : node.name);
}

Value with_short_sizes(const Value& value) {
  Shape shape = value.shape();
  for (Expr& size : shape) size = value.builder().shortened(size);
  return shape == value.shape() ? value : ops::view(value, shape, axis_variables(shape));
}

Operand copy_known(const Operand& operand, ops::Builder& builder) {
  const auto copy = [&](const Value& value) {
    if (!value.is_known()) fail("a graph that is passed to a function cannot read outer values");
    return value.copy_to(builder);
  };
  if (!operand.sequence) {
    Operand result = operand;
    if (operand.tensor) result.tensor = copy(operand.tensor);
    return result;
  }
  std::vector<Value> elements;
  for (const Value& element : *operand.sequence) elements.push_back(copy(element));
  return Operand::of_sequence(std::move(elements));
}

}  // namespace

Import::Import(const Model& parsed, Storage& bytes) : model(parsed), storage(bytes) {
  for (const Function& function : model.functions) {
    functions[{function.domain, function.name, function.overload}] = &function;
  }
}

const Function* Import::callee(const NodeMessage& node) const {
  const auto found = functions.find({node.domain, node.type, node.overload});
  return found == functions.end() ? nullptr : found->second;
}

Scope::Scope(Import& import, ops::Builder& builder)
    : import_(import), builder_(builder), opset_(import.model.opset) {}

Scope::Scope(Scope& outer, ops::Builder& builder)
    : import_(outer.import_),
      builder_(builder),
      outer_(&outer),
      depth_(outer.depth_ + 1),
      is_nested_(outer.is_nested_ || &builder != &outer.builder_),
      opset_(outer.opset_),
      function_attributes_(outer.function_attributes_) {
  if (&builder == &outer.builder_) random_keys_ = outer.random_keys_;
  if (depth_ > kDeepestNesting) {
    fail("graphs and functions are nested deeper than the limit of {}", kDeepestNesting);
  }
  ++import_.translated_nodes;
}

bool Scope::draws(const NodeMessage& node) const {
  const auto in_graph = [&](const GraphMessage& graph) {
    return std::ranges::any_of(graph.nodes, [&](const NodeMessage& each) { return draws(each); });
  };
  const auto in_attribute = [&](const Attribute& each) {
    return each.graph && in_graph(*each.graph);
  };
  if (std::ranges::any_of(node.attributes, in_attribute)) return true;
  const Function* function = import_.callee(node);
  if (function == nullptr) return is_random(node.type);
  return in_graph(function->body) || std::ranges::any_of(function->defaults, in_attribute);
}

Operand Scope::constant(const TensorMessage& message) {
  Operand operand = Value(builder_, storage().read(message));
  operand.small = small_type(message.data_type);
  return operand;
}

Operand Scope::find(std::string_view name) {
  if (name.empty()) return {};
  if (const auto found = values_.find(name); found != values_.end()) return found->second;
  if (const auto found = initializers_.find(name); found != initializers_.end()) {
    return values_[name] = constant(*found->second);
  }
  if (outer_ == nullptr) fail("the value \"{}\" is not defined", name);
  Operand operand = outer_->find(name);
  if (&outer_->builder_ != &builder_) operand = copy_known(operand, builder_);
  return values_[name] = operand;
}

const Attribute* Scope::resolve(const Attribute& attribute) const {
  if (attribute.reference.empty()) return &attribute;
  const auto found = function_attributes_.find(attribute.reference);
  return found == function_attributes_.end() ? nullptr : found->second;
}

Operands Scope::translate(const GraphMessage& graph) {
  for (const TensorMessage& tensor : graph.initializers) initializers_[tensor.name] = &tensor;
  const std::string outer_origin = builder_.origin();
  for (const NodeMessage& node : graph.nodes) translate_named(node);
  builder_.set_origin(outer_origin);
  return outputs_of(graph);
}

Operands Scope::outputs_of(const GraphMessage& graph) {
  Operands outputs;
  for (const ValueInfo& output : graph.outputs) outputs.push_back(find(output.name));
  return outputs;
}

void Scope::translate_named(const NodeMessage& node) {
  if (++import_.translated_nodes > kMostNodes) {
    fail("the model has more than the limit of {} nodes", kMostNodes);
  }
  try {
    builder_.set_origin(origin_of(node));
    translate(node);
  } catch (const Error& error) {
    fail("{}: {}", origin_of(node), error.what());
  }
}

void Scope::translate(const NodeMessage& node) {
  Call call(node, *this);
  const graph::NodeId first_new_node = builder_.graph().size();
  Operands results;
  if (const Function* function = import_.callee(node)) {
    results = call_function(*function, call);
  } else {
    results = Registry::standard().translations().at(registered_name(node))(call);
    call.refuse_unread();
    for (Operand& result : results) {
      if (moves_data(node.type) && ignores_values(node.type)) result.small = call.operand(0).small;
    }
  }
  results.resize(node.outputs.size());
  for (int position = 0; position < call.output_count(); ++position) {
    if (!call.wants_output(position)) continue;
    if (!results[position].tensor && !results[position].sequence && !results[position].is_absent) {
      fail("output {} (\"{}\") is not supported", position, node.outputs[position]);
    }
    if (Value& value = results[position].tensor; value) value = with_short_sizes(value);
    if (const Value& value = results[position].tensor;
        value && !value.is_known() && moves_data(node.type)) {
      // An operator that changes nothing returns its input, which is not its doing.
      if (value.node() >= first_new_node) builder_.graph().mark_moved(value.node());
    }
    define(node.outputs[position], std::move(results[position]));
  }
}

Operands Scope::call_function(const Function& function, Call& call) {
  const std::vector<ValueInfo>& inputs = function.body.inputs;
  if (call.input_count() > std::ssize(inputs)) {
    fail("expected at most {} inputs, found {}", inputs.size(), call.input_count());
  }
  Scope body(*this, builder_);
  body.outer_ = nullptr;
  body.opset_ = function.opset != 0 ? function.opset : import_.model.opset;
  body.function_attributes_ = call.attributes();
  for (const Attribute& fallback : function.defaults) {
    body.function_attributes_.emplace(fallback.name, &fallback);
  }
  for (int position = 0; position < std::ssize(inputs); ++position) {
    body.define(inputs[position].name, call.operand(position));
  }
  return body.translate(function.body);
}

}  // namespace sessile::onnx
