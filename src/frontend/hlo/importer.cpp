#include "frontend/hlo/importer.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "frontend/hlo/codes.h"
#include "frontend/hlo/scanner.h"

namespace sessile::hlo {
namespace {

/// Looks through all that the entry can reach before anything is translated, so that one error can
/// list all that is missing, and a program that is too large is refused at once.
class Survey {
 public:
  explicit Survey(const Module& module) : module_(module) {
    visit(module.entry, 0, 0);
    if (missing_.empty()) return;
    std::vector<std::string> items;
    for (const auto& [name, line] : missing_)
      items.push_back(fmt::format("{} (line {})", name, line));
    fail("the program uses what is not supported: {}", fmt::join(items, ", "));
  }

 private:
  /// With calls inlined.
  struct Size {
    int64_t instructions = 0;
    int depth = 0;
  };

  void visit(const Type& type, int line) {
    if (type.kind == Type::Kind::unsupported) missing_.try_emplace("the type " + type.name, line);
    for (const Type& part : type.parts) visit(part, line);
  }

  Size visit(const Computation& computation, int depth) {
    check_depth(depth, computation.line);
    for (const Parameter& parameter : computation.parameters)
      visit(parameter.type, computation.line);
    Size size;
    for (const Instruction& instruction : computation.instructions) {
      const std::string name = registered_name(instruction);
      if (Registry::standard().find(name) == nullptr)
        missing_.try_emplace(excerpt(name), instruction.line);
      for (const Type& type : instruction.types) visit(type, instruction.line);
      for (const auto& [key, attribute] : instruction.attributes)
        visit(attribute.type, instruction.line);
      std::vector<Size> parts;
      for (const Computation& region : instruction.regions)
        parts.push_back(visit(region, depth + 1));
      for (const std::string& callee : instruction.callees)
        parts.push_back(visit(callee, instruction.line, depth + 1));
      // A loop's condition is translated before the loop and again in its body.
      if (name == "while" && !parts.empty()) parts.push_back(parts[0]);
      ++size.instructions;
      for (const Size& part : parts)
        size = {size.instructions + part.instructions, std::max(size.depth, part.depth + 1)};
      check_depth(size.depth, instruction.line);
      if (size.instructions > kMostInstructions) {
        throw LocatedError(
            instruction.line,
            fmt::format(
                "with calls inlined, the program has more than the limit of {} instructions",
                kMostInstructions));
      }
    }
    return size;
  }

  Size visit(const std::string& name, int line, int depth) {
    const auto function = module_.functions.find(name);
    if (function == module_.functions.end())
      throw LocatedError(line, fmt::format("the computation '{}' is not defined", excerpt(name)));
    const auto [entry, is_new] = sizes_.try_emplace(name);
    if (is_new) entry->second = visit(function->second, depth);
    if (!entry->second) throw LocatedError(line, fmt::format("'{}' calls itself", excerpt(name)));
    return *entry->second;
  }

  static void check_depth(int depth, int line) {
    if (depth > kDeepestNesting)
      throw LocatedError(
          line,
          fmt::format("calls and regions are nested deeper than the limit of {}", kDeepestNesting));
  }

  const Module& module_;
  std::map<std::string, int> missing_;
  std::map<std::string, std::optional<Size>> sizes_;
};

Operand define_input(ops::Builder& builder, const std::string& name, const Type& type,
                     const Request& request, Encodings& encodings) {
  if (type.kind == Type::Kind::token) {
    if (request.is_for_xla) builder.graph().parameter(name, {ElementType::boolean, {0}});
    return {};
  }
  if (type.kind == Type::Kind::tuple) {
    Operands parts;
    for (const Type& part : type.parts)
      parts.push_back(define_input(builder, fmt::format("{}[{}]", name, parts.size()), part,
                                   request, encodings));
    return Operand::of_tuple(std::move(parts));
  }
  Shape shape;
  if (const auto given = request.shapes.find(name); given != request.shapes.end()) {
    shape.assign(given->second.begin(), given->second.end());
    ops::check_limits(shape);
    const auto fits = [](int64_t stated, int64_t size) {
      return stated == Type::kOpen || stated == size;
    };
    if (!std::ranges::equal(type.shape, given->second, fits))
      fail("input \"{}\" is {}, which the shape {} does not fit", name, to_string(type),
           to_string(shape));
  } else {
    for (const int64_t size : type.shape)
      shape.push_back(size == Type::kOpen
                          ? builder.new_symbol(fmt::format("{}[{}]", name, shape.size()))
                          : size);
  }
  if (type.is_complex) shape.emplace_back(2);
  const Value input(builder, builder.graph().parameter(name, {type.stored_element(), shape}));
  if (type.small != nullptr) {
    encodings[name] = type.small->name;
    return from_codes(input, type);
  }
  return type.is_complex ? Operand::of_pairs(input) : input;
}

/// XLA passes a token as an empty array.
void define_outputs(ops::Builder& builder, const Operands& results, const Request& request,
                    std::vector<int>& complex, Encodings& encodings) {
  graph::Graph& graph = builder.graph();
  for (const Operand& result : results) {
    if (result.tuple) define_outputs(builder, *result.tuple, request, complex, encodings);
    if (result.tuple || (!result.tensor && !request.is_for_xla)) continue;
    const auto position = static_cast<int>(graph.outputs().size());
    const std::string name = fmt::format("result{}", position);
    builder.set_origin(fmt::format("output \"{}\"", name));
    if (result.imaginary) complex.push_back(position);
    if (result.small != nullptr) encodings[name] = result.small->name;
    graph.output(name, result.tensor
                           ? (result.imaginary ? result.pairs() : stored_form(result)).node()
                           : graph.constant(Tensor::zeros(ElementType::boolean, {0})));
  }
}

bool is_stablehlo(std::string_view text) {
  Scanner scanner(text, ".");
  const std::string_view word = scanner.peek_word();
  return scanner.sees("#") || scanner.sees("\"") || word == "module" || word == "func.func";
}

}  // namespace

void check_support(const Module& module) { const Survey survey(module); }

Imported import_text(std::string_view text, const Request& request) {
  if (text.starts_with("ML\xEFR")) fail("this is MLIR's bytecode: expected its text");
  Module module = is_stablehlo(text) ? parse_stablehlo(text) : parse_hlo(text);
  module.drops_whole_windows |= request.is_for_xla;
  check_support(module);
  const Computation& entry = module.functions.at(module.entry);

  ops::Builder builder;
  graph::Graph& graph = builder.graph();
  Operands arguments;
  std::vector<int> donated;
  Encodings encodings;
  for (const Parameter& parameter : entry.parameters) {
    if (parameter.is_donated && parameter.type.kind == Type::Kind::tensor)
      donated.push_back(static_cast<int>(graph.parameters().size()));
    arguments.push_back(define_input(builder, parameter.name, parameter.type, request, encodings));
  }
  std::set<std::string> names;
  for (const graph::NodeId node : graph.parameters())
    names.insert(graph[node].as<graph::Parameter>()->name);
  for (const auto& [name, shape] : request.shapes) {
    if (!names.contains(name))
      fail("a shape is given for \"{}\", but the inputs are \"{}\"", name,
           fmt::join(names, "\", \""));
  }
  std::vector<int> complex;
  define_outputs(builder, Region{&module, &entry}.run(builder, arguments), request, complex,
                 encodings);
  if (request.is_for_xla && !encodings.empty())
    fail("arguments and results of the type {} are not supported", encodings.begin()->second);
  return {std::move(graph), module.name, std::move(donated), std::move(complex),
          std::move(encodings)};
}

std::vector<std::string> supported_operations() {
  std::vector<std::string> names;
  for (const auto& [name, entry] : Registry::standard().entries()) names.push_back(name);
  return names;
}

}  // namespace sessile::hlo
