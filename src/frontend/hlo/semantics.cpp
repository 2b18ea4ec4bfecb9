#include "frontend/hlo/semantics.h"

#include <algorithm>
#include <map>

#include "frontend/hlo/call.h"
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
      operands = {add("reshape", operands, {.element = types.at(operands[0]).element})};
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
  return {type.element, {type.shape.begin(), type.shape.end()}};
}

/// Moves the parameters and results of a computation past what only renames their bytes.
void absorb_reinterpretations(Computation& entry) {
  const std::map<ValueId, Type> types = types_in(entry);
  std::map<ValueId, int> uses;
  for (const ValueId result : entry.results) ++uses[result];
  for (const Instruction& instruction : entry.instructions) {
    for (const ValueId operand : instruction.operands) ++uses[operand];
  }
  const auto keeps_bytes = [&](const Instruction& instruction) {
    const bool is_cast = instruction.name == "bitcast_convert";
    if ((!is_cast && instruction.name != "reshape" && instruction.name != "copy") ||
        instruction.operands.size() != 1 || !types.at(instruction.operands[0]).parts.empty())
      return false;
    const auto from = tensor_type(types.at(instruction.operands[0]), instruction.line);
    const auto to = tensor_type(instruction.types[0], instruction.line);
    return (is_cast || from.element == to.element) &&
           element_count(from.shape) * size_of(from.element) ==
               element_count(to.shape) * size_of(to.element);
  };
  std::vector<Instruction> kept;
  for (Instruction& instruction : entry.instructions) {
    const auto parameter =
        keeps_bytes(instruction) && uses[instruction.operands[0]] == 1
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
    if (result == entry.results.end() || uses[*result] != 1 || !keeps_bytes(kept[position]))
      continue;
    *result = kept[position].operands[0];
    kept.erase(kept.begin() + static_cast<std::ptrdiff_t>(position));
  }
  entry.instructions = std::move(kept);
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
  for (const Parameter& parameter : entry.parameters)
    semantics.inputs.push_back(tensor_type(parameter.type, entry.line));
  for (const ValueId result : entry.results)
    semantics.outputs.push_back(tensor_type(types.at(result), entry.line));
  absorb_reinterpretations(entry);

  ops::Builder builder;
  graph::Graph& graph = builder.graph();
  Operands arguments;
  for (const Parameter& parameter : entry.parameters) {
    arguments.emplace_back(
        Value(builder, graph.parameter(parameter.name, tensor_type(parameter.type, entry.line))));
  }
  for (const Value& result : tensors_of(Region{&module, &entry}.run(builder, arguments)))
    graph.output(fmt::format("Out{}", graph.outputs().size()), result.node());
  semantics.graph = std::move(graph);
  return semantics;
}

std::optional<ElementType> element_type_named(std::string_view name) {
  const Type type = scalar_type(name);
  return type.kind == Type::Kind::tensor && !type.is_complex ? std::optional(type.element)
                                                             : std::nullopt;
}

}  // namespace sessile::hlo
