#include "frontend/onnx/call.h"

#include <array>

#include "frontend/onnx/registry.h"
#include "frontend/onnx/scope.h"
#include "ops/indexing.h"
#include "ops/movement.h"

namespace sessile::onnx {

Operand Operand::of_sequence(std::vector<Value> elements) {
  Operand operand;
  operand.sequence = std::make_shared<std::vector<Value>>(std::move(elements));
  return operand;
}

Operand Operand::of_stack(Value elements) {
  Operand operand(std::move(elements));
  operand.is_stack = true;
  return operand;
}

std::vector<Value> tensors_of(const Operands& operands) {
  std::vector<Value> values;
  for (const Operand& operand : operands) {
    if (!operand.tensor || operand.is_stack)
      fail("a sequence or an optional value that only a run knows is not supported");
    if (operand.small != nullptr)
      fail("the element type {} is not supported here", operand.small->name);
    values.push_back(operand.tensor);
  }
  return values;
}

Call::Call(const NodeMessage& node, Scope& scope)
    : node_(node), scope_(scope), read_inputs_(node.inputs.size()) {
  for (const std::string_view name : node.inputs) inputs_.push_back(scope.find(name));
  for (const Attribute& attribute : node.attributes) {
    if (const Attribute* resolved = scope.resolve(attribute))
      attributes_[attribute.name] = resolved;
  }
  if (opset() < 7 && node.domain.empty()) upgrade();
}

// Before opset 7, broadcasting had to be asked for, and could start at any axis.
void Call::upgrade() {
  ignore({"consumed_inputs"});
  const bool is_sloped = node_.type == "PRelu";
  if (!(flag("broadcast") && has("axis")) && !is_sloped) return;
  const Value second = input(1);
  const int rank = input(0).rank();
  if (is_sloped && (second.rank() != 1 || rank < 2)) return;
  const int end = (is_sloped ? 1 : axis(rank)) + second.rank();
  if (end < rank)
    inputs_[1] = unsqueeze(second, ops::axis_range(second.rank(), second.rank() + rank - end));
}

ops::Builder& Call::builder() const { return scope_.builder(); }

int64_t Call::opset() const { return scope_.opset(); }

Operand Call::operand(int position) {
  if (position >= input_count()) return {};
  read_inputs_[position] = true;
  return inputs_[position];
}

Value Call::input(int position) {
  Value value = optional_input(position);
  if (!value) fail("input {} is missing", position);
  return value;
}

Value Call::optional_input(int position) {
  const Operand found = operand(position);
  if (found.sequence || found.is_stack)
    fail("expected a tensor as input {}, found a sequence", position);
  if (found.small != nullptr && !ignores_values(node_.type))
    fail("the element type {} is not supported by this operator", found.small->name);
  return found.tensor;
}

Value Call::decoded_input(int position) {
  const Operand found = operand(position);
  return found.small != nullptr ? decode(found.tensor, *found.small) : optional_input(position);
}

std::vector<Value> Call::all_inputs() {
  std::vector<Value> values = {input(0)};
  for (int position = 1; position < input_count(); ++position) values.push_back(input(position));
  return values;
}

const std::vector<Value>& Call::sequence_input(int position) {
  if (operand(position).is_stack) fail("a sequence whose length only a run knows is not supported");
  if (!operand(position).sequence) fail("expected a sequence as input {}", position);
  return *inputs_[position].sequence;
}

Tensor Call::constant_input(int position, std::string_view name) {
  std::optional<Tensor> constant = ops::evaluate(input(position));
  if (!constant) {
    fail("{} (\"{}\") must be a constant: a value that only a run knows is not supported", name,
         node_.inputs[position]);
  }
  return std::move(*constant);
}

std::vector<int64_t> Call::constant_integers(int position, std::string_view name) {
  const Tensor constant = constant_input(position, name);
  if (!is_integer(constant.type)) {
    fail("expected integers for {}, found {}", name, name_of(constant.type));
  }
  std::vector<int64_t> values;
  for (int64_t element = 0; element < constant.size(); ++element) {
    values.push_back(constant.get(element).as_integer());
  }
  return values;
}

int64_t Call::constant_integer(int position, std::string_view name) {
  const std::vector<int64_t> values = constant_integers(position, name);
  if (values.size() != 1) fail("expected one number for {}, found {}", name, values.size());
  return values[0];
}

std::optional<std::vector<int64_t>> Call::attribute_or_input(std::string_view name, int position) {
  if (has(name)) return integers(name);
  if (optional_input(position)) return constant_integers(position, name);
  return std::nullopt;
}

std::vector<int> Call::axes(std::string_view name, int position, int rank) {
  try {
    return ops::normalize_axes(attribute_or_input(name, position).value_or(std::vector<int64_t>()),
                               rank);
  } catch (const Error& error) {
    if (has(name) || ops::evaluate(input(position))) throw;
    const auto count = element_count(input(position).shape()).constant();
    if (!count || *count > rank) throw;
    std::vector<int64_t> axes;
    for (const Expr& given : ops::expressions_of(input(position))) {
      builder().require(minimum(given + rank, rank - 1 - given),
                        fmt::format("expected an axis in [{}, {}]", -rank, rank - 1));
      int64_t& axis = axes.emplace_back(0);
      while (axis + 1 < rank && !scope_.ask({ops::is_equal(given % rank, axis), {}, error.what()}))
        ++axis;
    }
    return ops::normalize_axes(axes, rank);
  }
}

bool Call::wants_output(int position) const {
  return position < output_count() && !node_.outputs[position].empty();
}

const Attribute& Call::attribute(std::string_view name, Attribute::Kind kind) {
  static constexpr std::array kKinds = {"another kind", "a float",  "an integer",
                                        "a string",     "a tensor", "a graph",
                                        "floats",       "integers", "strings"};
  if (!has(name)) fail("the attribute {} is missing", name);
  const Attribute& found = *attributes_.at(name);
  if (found.kind != kind) {
    fail("expected {} for the attribute {}, found {}", kKinds.at(static_cast<size_t>(kind)), name,
         kKinds.at(static_cast<size_t>(found.kind)));
  }
  read_attributes_.insert(&found);
  return found;
}

void Call::ignore(std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) {
    if (has(name)) read_attributes_.insert(attributes_.at(name));
  }
}

int64_t Call::integer(std::string_view name, std::optional<int64_t> otherwise) {
  return otherwise && !has(name) ? *otherwise : attribute(name, Attribute::Kind::integer).integer;
}

bool Call::flag(std::string_view name, bool otherwise) {
  return integer(name, otherwise ? 1 : 0) != 0;
}

double Call::real(std::string_view name, std::optional<float> otherwise) {
  return otherwise && !has(name) ? *otherwise : attribute(name, Attribute::Kind::real).real;
}

std::string_view Call::text(std::string_view name, std::optional<std::string_view> otherwise) {
  return otherwise && !has(name) ? *otherwise : attribute(name, Attribute::Kind::text).text;
}

std::vector<int64_t> Call::integers(std::string_view name,
                                    std::optional<std::vector<int64_t>> otherwise) {
  if (otherwise && !has(name)) return std::move(*otherwise);
  return attribute(name, Attribute::Kind::integers).integers;
}

Tensor Call::float_list(std::string_view name) {
  const std::vector<float>& values = attribute(name, Attribute::Kind::reals).reals;
  Tensor list = Tensor::zeros(ElementType::float32, {std::ssize(values)});
  int64_t position = 0;
  for (const float value : values) list.set(position++, Literal::from_double(list.type, value));
  return list;
}

std::vector<std::string_view> Call::texts(std::string_view name) {
  return attribute(name, Attribute::Kind::texts).texts;
}

Operand Call::tensor_operand(std::string_view name) {
  const auto& message = attribute(name, Attribute::Kind::tensor).tensor;
  if (!message) fail("the attribute {} holds no tensor", name);
  return scope_.constant(*message);
}

Tensor Call::tensor(std::string_view name) {
  const Operand found = tensor_operand(name);
  if (found.small != nullptr) fail("the element type {} is not supported here", found.small->name);
  return *found.tensor.constant();
}

const GraphMessage& Call::graph(std::string_view name) {
  const auto& message = attribute(name, Attribute::Kind::graph).graph;
  if (!message) fail("the attribute {} holds no graph", name);
  return *message;
}

int Call::axis(int rank, std::optional<int64_t> otherwise) {
  return ops::normalize_axis(integer("axis", otherwise), rank);
}

ElementType Call::type(std::string_view name, std::optional<ElementType> otherwise) {
  return otherwise && integer(name, 0) == 0 ? *otherwise : element_type(integer(name));
}

Operands Call::apply(std::string_view type, Operands inputs,
                     const std::optional<Attributes>& attributes) {
  NodeMessage node;
  node.type = type;
  node.inputs.resize(inputs.size());
  node.outputs = node_.outputs;
  Call other(node, scope_);
  other.inputs_ = std::move(inputs);
  other.attributes_ = attributes.value_or(attributes_);
  Operands results = Registry::standard().translations().at(type)(other);
  read_attributes_.merge(other.read_attributes_);
  return results;
}

void Call::refuse_unread() const {
  for (const auto& [name, attribute] : attributes_) {
    if (!read_attributes_.contains(attribute)) fail("the attribute {} is not supported", name);
  }
  for (int position = 0; position < input_count(); ++position) {
    if (!read_inputs_[position] && !node_.inputs[position].empty()) {
      fail("input {} (\"{}\") is not supported", position, node_.inputs[position]);
    }
  }
}

}  // namespace sessile::onnx
