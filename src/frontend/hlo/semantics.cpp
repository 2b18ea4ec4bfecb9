#include "frontend/hlo/semantics.h"

#include <algorithm>
#include <map>

#include "frontend/hlo/codes.h"
#include "frontend/hlo/importer.h"
#include "frontend/hlo/literals.h"
#include "frontend/hlo/scanner.h"

namespace sessile::hlo {
namespace {

const std::map<std::string_view, Operation> kReductions = {
    {"reduce_add", Operation::add},         {"reduce_multiply", Operation::multiply},
    {"reduce_max", Operation::maximum},     {"reduce_min", Operation::minimum},
    {"reduce_and", Operation::bitwise_and}, {"reduce_or", Operation::bitwise_or},
    {"reduce_xor", Operation::bitwise_xor}};

std::map<ValueId, Type> types_in(const Computation& computation) {
  std::map<ValueId, Type> types;
  for (const Parameter& parameter : computation.parameters) types[parameter.value] = parameter.type;
  for (const Instruction& instruction : computation.instructions)
    types[instruction.results[0]] = instruction.types[0];
  return types;
}

void expand_shorthands(Computation& computation) {
  const std::map<ValueId, Type> types = types_in(computation);
  ValueId next = types.rbegin()->first + 1;
  std::vector<Instruction> expanded;
  for (Instruction& instruction : computation.instructions) {
    const auto add = [&](std::string name, std::vector<ValueId> operands, Type type) {
      expanded.push_back(
          {std::move(name), instruction.line, std::move(operands), {next}, {std::move(type)}});
      return next++;
    };
    std::vector<ValueId>& operands = instruction.operands;
    const Type scalar{.element = instruction.types[0].element};
    if (const auto found = kReductions.find(instruction.name); found != kReductions.end()) {
      const Operation operation = found->second;
      operands.push_back(add("constant", {}, scalar));
      expanded.back().attributes["value"] = {
          .kind = Attribute::Kind::tensor,
          .tensor = Tensor::scalar(operation == Operation::bitwise_xor
                                       ? Literal{scalar.element, 0}
                                       : identity_of(operation, scalar.element)),
          .type = scalar};
      const bool is_extreme = operation == Operation::maximum || operation == Operation::minimum;
      instruction.attributes["applies"] =
          Attribute::of(is_extreme ? name_of(operation) : found->first.substr(7));
      instruction.name = "reduce";
    } else if (instruction.name == "exp") {
      instruction.name = "exponential";
    } else if (instruction.name == "select_lt" && operands.size() == 4) {
      const ValueId condition =
          add("compare", {operands[0], operands[1]},
              {.element = ElementType::boolean, .shape = instruction.types[0].shape});
      expanded.back().attributes["comparison_direction"] = Attribute::of("LT");
      instruction.name = "select";
      operands = {condition, operands[2], operands[3]};
    } else if (instruction.name == "broadcast_in_dim" && operands.size() == 1 &&
               instruction.attributes["broadcast_dimensions"].items.empty()) {
      instruction.attributes["broadcast_dimensions"].kind = Attribute::Kind::list;
      const Type& source = types.at(operands[0]);
      operands = {add("reshape", operands, {.element = source.element, .small = source.small})};
    }
    expanded.push_back(std::move(instruction));
  }
  computation.instructions = std::move(expanded);
}

Module parse(std::string_view text) {
  Module module = parse_hlo(text);
  for (auto& [name, computation] : module.functions) expand_shorthands(computation);
  check_support(module);
  return module;
}

/// The values named Out0, Out1 and so on, or else the root or its parts.
std::vector<ValueId> outputs_of(const Computation& entry) {
  std::vector<ValueId> outputs;
  const auto& all = entry.instructions;
  for (auto found = all.begin();
       (found = std::ranges::find(all, fmt::format("Out{}", outputs.size()),
                                  &Instruction::label)) != all.end();) {
    outputs.push_back(found->results[0]);
  }
  if (std::ranges::count(outputs, entry.results[0]) != 0) return outputs;
  const auto root = std::ranges::find(all, entry.results, &Instruction::results);
  return root != all.end() && root->name == "tuple" ? root->operands : entry.results;
}

graph::TensorType tensor_type(const Type& type, int line) {
  if (type.kind != Type::Kind::tensor || std::ranges::count(type.shape, Type::kOpen) != 0)
    throw LocatedError(line, fmt::format("expected a fixed tensor, found {}", to_string(type)));
  if (type.is_complex)
    throw LocatedError(line, fmt::format("expected real numbers, found {}", to_string(type)));
  return {type.stored_element(), {type.shape.begin(), type.shape.end()}};
}

/// Moves the parameters and results of a computation past what only renames their bytes.
void absorb_reinterpretations(Computation& entry) {
  const std::map<ValueId, Type> types = types_in(entry);
  std::map<ValueId, int> uses;
  for (const ValueId result : entry.results) ++uses[result];
  for (const Instruction& instruction : entry.instructions) {
    for (const ValueId operand : instruction.operands) ++uses[operand];
  }
  // `is_outward` is for a result. A port of 4-bit codes stays one, since it may not be packed.
  const auto keeps_bytes = [&](const Instruction& instruction, bool is_outward) {
    const bool is_cast = instruction.name == "bitcast_convert";
    if ((!is_cast && instruction.name != "reshape" && instruction.name != "copy") ||
        instruction.operands.size() != 1 || !types.at(instruction.operands[0]).parts.empty())
      return false;
    const Type& from = types.at(instruction.operands[0]);
    const Type& to = instruction.types[0];
    const auto bits = [&](const Type& type) {
      return element_count(tensor_type(type, instruction.line).shape) * type.bits();
    };
    return bits(from) == bits(to) &&
           (is_cast ? (is_outward ? to : from).bits() >= 8
                    : from.element == to.element && from.small == to.small);
  };
  std::vector<Instruction> kept;
  for (Instruction& instruction : entry.instructions) {
    const auto parameter =
        keeps_bytes(instruction, false) && uses[instruction.operands[0]] == 1
            ? std::ranges::find(entry.parameters, instruction.operands[0], &Parameter::value)
            : entry.parameters.end();
    if (parameter == entry.parameters.end()) {
      kept.push_back(std::move(instruction));
      continue;
    }
    parameter->value = instruction.results[0];
    parameter->type = instruction.types[0];
  }
  for (size_t position = kept.size(); position-- > 0;) {
    const auto result = std::ranges::find(entry.results, kept[position].results[0]);
    if (result == entry.results.end() || uses[*result] != 1 || !keeps_bytes(kept[position], true))
      continue;
    *result = kept[position].operands[0];
    kept.erase(kept.begin() + static_cast<std::ptrdiff_t>(position));
  }
  entry.instructions = std::move(kept);
}

/// Codes that are only moved are decoded for nothing, which must not count as computing.
graph::Graph without_unread_nodes(const graph::Graph& source) {
  std::vector<bool> is_read(source.size());
  for (const graph::Output& output : source.outputs()) is_read[output.node] = true;
  for (graph::NodeId id = source.size(); id-- > 0;) {
    is_read[id] = is_read[id] || has_effect(source[id]);
    for (const graph::NodeId input : source[id].inputs)
      is_read[input] = is_read[input] || is_read[id];
  }
  graph::Graph result;
  std::vector<graph::NodeId> copies(source.size());
  for (graph::NodeId id = 0; id < source.size(); ++id) {
    graph::Node node = source[id];
    for (graph::NodeId& input : node.inputs) input = copies[input];
    if (const auto* parameter = node.as<graph::Parameter>()) {
      copies[id] = result.parameter(parameter->name, node.type);
    } else if (is_read[id]) {
      copies[id] = result.add(std::move(node));
    }
  }
  for (const auto& [condition, message] : source.requirements()) result.require(condition, message);
  for (const auto& [name, node] : source.outputs()) result.output(name, copies[node]);
  return result;
}

}  // namespace

bool Semantics::is_verbatim() const {
  return inputs.size() == 1 && outputs.size() == 1 &&
         graph.outputs()[0].node == graph.parameters()[0];
}

void check_semantics(std::string_view text) { parse(text); }

Semantics import_semantics(std::string_view text) {
  Module module = parse(text);
  Computation& entry = module.functions.at(module.entry);
  entry.results = outputs_of(entry);
  Semantics semantics;
  const std::map<ValueId, Type> types = types_in(entry);
  for (const Parameter& parameter : entry.parameters) semantics.inputs.push_back(parameter.type);
  for (const ValueId result : entry.results)
    tensor_type(semantics.outputs.emplace_back(types.at(result)), entry.line);
  absorb_reinterpretations(entry);

  ops::Builder builder;
  graph::Graph& graph = builder.graph();
  Operands arguments;
  for (const Parameter& parameter : entry.parameters) {
    const Value given(builder,
                      graph.parameter(parameter.name, tensor_type(parameter.type, entry.line)));
    arguments.push_back(parameter.type.small != nullptr ? from_codes(given, parameter.type)
                                                        : given);
    semantics.has_halves.push_back(parameter.type.bits() == 4);
  }
  for (const Operand& result : Region{&module, &entry}.run(builder, arguments)) {
    graph.output(fmt::format("Out{}", graph.outputs().size()), stored_form(result).node());
    semantics.has_halves.push_back(result.small != nullptr && result.small->bits == 4);
  }
  semantics.graph = without_unread_nodes(graph);
  return semantics;
}

std::optional<Type> element_type_named(std::string_view name) {
  const Type type = scalar_type(name);
  return type.kind == Type::Kind::tensor && !type.is_complex ? std::optional(type) : std::nullopt;
}

}  // namespace sessile::hlo
