#include "frontend/onnx/importer.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <utility>

#include "base/hash.h"
#include "frontend/onnx/registry.h"
#include "frontend/onnx/scope.h"
#include "runtime/saved/container.h"

namespace sessile::onnx {
namespace {

constexpr int64_t kOldestOpset = 1;
constexpr int64_t kNewestOpset = 29;

/// Looks through everything that the model can reach before anything is translated, so that one
/// error can list all that is missing.
class Survey {
 public:
  explicit Survey(const Import& import) : import_(import) {
    visit(import.model.graph, import.model.opset, 0);
  }

  void refuse_unsupported() const {
    std::string list;
    for (const auto& [name, count] : unsupported_) {
      list += fmt::format("{}{} ({} node{})", list.empty() ? "" : ", ", name, count,
                          count == 1 ? "" : "s");
    }
    if (!list.empty()) fail("the model uses operators that are not supported: {}", list);
  }

 private:
  /// These two give the number of nodes with functions inlined.
  int64_t visit(const GraphMessage& graph, int64_t opset, int depth) {
    if (depth > kDeepestNesting) {
      fail("graphs and functions are nested deeper than the limit of {}", kDeepestNesting);
    }
    int64_t count = 0;
    for (const NodeMessage& node : graph.nodes) {
      count += 1 + visit(node.attributes, opset, depth);
      if (const Function* function = import_.callee(node)) {
        count += visit(*function, depth + 1);
      } else if (node.domain.empty() && (opset < kOldestOpset || opset > kNewestOpset)) {
        fail("opset {} is not supported: expected {} to {}", opset, kOldestOpset, kNewestOpset);
      } else if (!Registry::standard().translations().contains(registered_name(node))) {
        ++unsupported_[registered_name(node)];
      }
      if (count > kMostNodes) fail("the model has more than the limit of {} nodes", kMostNodes);
    }
    return count;
  }

  int64_t visit(const std::vector<Attribute>& attributes, int64_t opset, int depth) {
    int64_t count = 0;
    for (const Attribute& attribute : attributes) {
      if (attribute.graph) count += visit(*attribute.graph, opset, depth + 1);
    }
    return count;
  }

  int64_t visit(const Function& function, int depth) {
    const auto [entry, is_new] = function_sizes_.try_emplace(&function, -1);
    if (is_new) {
      const int64_t opset = function.opset != 0 ? function.opset : import_.model.opset;
      entry->second = visit(function.body, opset, depth) + visit(function.defaults, opset, depth);
    }
    if (entry->second < 0) fail("the function \"{}\" calls itself", function.name);
    return entry->second;
  }

  const Import& import_;
  std::map<std::string, int64_t> unsupported_;
  std::map<const Function*, int64_t> function_sizes_;
};

using NamedSizes = std::map<std::string_view, Expr>;

/// Some exporters give all open dimensions one placeholder for a name.
bool is_named(const Dimension& dimension) {
  const std::string_view name = dimension.name;
  return dimension.size < 0 && !name.empty() && name != "?" && name != "-1" && name != "None";
}

void fix_dimensions(const ValueInfo& input, const std::vector<int64_t>& sizes, NamedSizes& named) {
  ops::check_limits(Shape(sizes.begin(), sizes.end()));
  if (!input.shape) return;
  if (sizes.size() != input.shape->size()) {
    fail("expected a shape of rank {}, found one of rank {}", input.shape->size(), sizes.size());
  }
  for (size_t axis = 0; axis < sizes.size(); ++axis) {
    const Dimension& dimension = (*input.shape)[axis];
    if (dimension.size >= 0 && dimension.size != sizes[axis]) {
      fail("expected {} at axis {} of the shape, found {}", dimension.size, axis, sizes[axis]);
    }
    if (!is_named(dimension)) continue;
    const Expr& size = named.try_emplace(dimension.name, sizes[axis]).first->second;
    if (size != sizes[axis]) {
      fail("the dimension \"{}\" is given as both {} and {}", dimension.name, to_string(size),
           sizes[axis]);
    }
  }
}

graph::TensorType input_type(const ValueInfo& input, const Request& request, NamedSizes& named,
                             ops::Builder& builder) {
  const FixedShapes& fixed = request.shapes;
  if (!input.is_tensor) fail("inputs other than tensors are not supported");
  graph::TensorType type{
      small_type(input.data_type) != nullptr ? ElementType::uint8 : element_type(input.data_type),
      {}};
  if (const auto given = fixed.find(std::string(input.name)); given != fixed.end()) {
    type.shape.assign(given->second.begin(), given->second.end());
    return type;
  }
  if (!input.shape) fail("the model does not state its rank, so its shape must be given");
  for (const Dimension& dimension : *input.shape) {
    if (dimension.size >= 0) {
      type.shape.emplace_back(dimension.size);
    } else if (!is_named(dimension) || request.unshared.contains(dimension.name)) {
      type.shape.push_back(
          builder.new_symbol(fmt::format("{}[{}]", input.name, type.shape.size())));
    } else {
      const auto [entry, is_new] = named.try_emplace(dimension.name);
      if (is_new) entry->second = builder.new_symbol(std::string(dimension.name));
      type.shape.push_back(entry->second);
    }
  }
  ops::check_limits(type.shape);
  return type;
}

void define_inputs(const GraphMessage& graph, const Request& request, Scope& scope) {
  const FixedShapes& fixed = request.shapes;
  std::set<std::string_view> constants;
  for (const TensorMessage& initializer : graph.initializers) constants.insert(initializer.name);
  std::vector<const ValueInfo*> inputs;
  std::set<std::string_view> names;
  std::string list;
  for (const ValueInfo& input : graph.inputs) {
    if (constants.contains(input.name)) continue;
    if (!names.insert(input.name).second) fail("two inputs are named \"{}\"", input.name);
    inputs.push_back(&input);
    list += fmt::format("{}\"{}\"", list.empty() ? "" : ", ", input.name);
  }
  for (const auto& [name, sizes] : fixed) {
    if (!names.contains(name)) {
      fail("a shape is given for \"{}\", but the model's inputs are {}", name, list);
    }
  }
  const auto for_each_input = [&](const std::function<void(const ValueInfo&)>& action) {
    for (const ValueInfo* input : inputs) {
      try {
        action(*input);
      } catch (const Error& error) {
        fail("input \"{}\": {}", input->name, error.what());
      }
    }
  };
  NamedSizes named;
  for_each_input([&](const ValueInfo& input) {
    const auto given = fixed.find(std::string(input.name));
    if (given != fixed.end()) fix_dimensions(input, given->second, named);
  });
  ops::Builder& builder = scope.builder();
  for_each_input([&](const ValueInfo& input) {
    const graph::TensorType type = input_type(input, request, named, builder);
    Operand operand = Value(builder, builder.graph().parameter(std::string(input.name), type));
    operand.small = small_type(input.data_type);
    scope.define(input.name, operand);
  });
}

[[noreturn]] void refuse_weight(const GraphMessage& graph, std::string_view name) {
  constexpr size_t kMostListed = 12;
  std::vector<std::string_view> names;
  for (const ValueInfo& input : graph.inputs) names.push_back(input.name);
  for (const TensorMessage& weight : graph.initializers) names.push_back(weight.name);
  fail("the model has no input or weight \"{}\": it has \"{}\"{}", name,
       fmt::join(std::span(names).first(std::min(names.size(), kMostListed)), "\", \""),
       names.size() > kMostListed ? " and more" : "");
}

std::map<std::string, Tensor> lift_weights(const GraphMessage& graph,
                                           const std::vector<std::string>& names, Scope& scope) {
  std::map<std::string_view, const TensorMessage*> messages;
  for (const TensorMessage& message : graph.initializers) messages[message.name] = &message;
  std::map<std::string, Tensor> weights;
  for (const std::string& name : names) {
    if (!messages.contains(name)) refuse_weight(graph, name);
    element_type(messages[name]->data_type);
    const Tensor& weight = weights[name] = scope.storage().read(*messages[name]);
    const graph::TensorType type{weight.type, {weight.shape.begin(), weight.shape.end()}};
    scope.define(messages[name]->name,
                 Value(scope.builder(), scope.builder().graph().parameter(name, type)));
  }
  return weights;
}

uint64_t structure_of(const GraphMessage& graph) {
  uint64_t hash = 0;
  const auto add = [&](std::string_view text) {
    for (const unsigned char byte : text) hash = mix(hash, byte);
  };
  for (const NodeMessage& node : graph.nodes) {
    add(node.type);
    std::ranges::for_each(node.inputs, add);
    for (const Attribute& attribute : node.attributes) {
      hash = mix(hash, attribute.graph ? structure_of(*attribute.graph) : attribute.integer);
      for (const int64_t integer : attribute.integers) hash = mix(hash, integer);
    }
  }
  for (const TensorMessage& weight : graph.initializers) {
    for (const int64_t size : weight.dimensions) hash = mix(hash, size);
  }
  return hash;
}

Imported translate(const Model& model, Storage& storage, const Request& request, Route* route) {
  Import import(model, storage);
  import.route = route;
  ops::Builder builder;
  Scope scope(import, builder);
  define_inputs(model.graph, request, scope);
  std::map<std::string, Tensor> lifted = lift_weights(model.graph, request.lifted, scope);
  const Operands outputs = scope.translate_model(model.graph);
  Imported imported{{}, std::move(lifted), storage.external_files(), structure_of(model.graph)};
  if (route != nullptr && route->ends_in_question()) {
    builder.graph().output("answer", outputs[0].tensor.node());
    return {.graph = std::move(builder.graph()),
            .lifted = std::move(imported.lifted),
            .coverage = Coverage::question};
  }
  if (route != nullptr) imported.coverage = Coverage::one;
  if (import.variants > kMostVariants) imported.coverage = Coverage::usual;
  for (size_t position = 0; position < outputs.size(); ++position) {
    const std::string name(model.graph.outputs[position].name);
    const Operand& output = outputs[position];
    builder.set_origin(fmt::format("output \"{}\"", name));
    if (output.is_stack)
      fail("output \"{}\": a sequence whose length only a run knows is not supported", name);
    if (output.small != nullptr) imported.encodings[name] = output.small->name;
    if (output.tensor) builder.graph().output(name, output.tensor.node());
    for (size_t index = 0; output.sequence && index < output.sequence->size(); ++index)
      builder.graph().output(fmt::format("{}[{}]", name, index), (*output.sequence)[index].node());
    if (!output.tensor && !output.sequence && !output.is_absent)
      fail("output {} has no name", position);
  }
  std::set<std::string_view> weights;
  for (const TensorMessage& weight : model.graph.initializers) weights.insert(weight.name);
  for (const ValueInfo& input : model.graph.inputs) {
    if (weights.contains(input.name)) {
      imported.defaults.emplace_back(input.name);
    } else if (const ops::SmallType* small = small_type(input.data_type)) {
      imported.encodings[std::string(input.name)] = small->name;
    }
  }
  imported.graph = std::move(builder.graph());
  return imported;
}

/// Searches depth first for a variant that fits the shapes.
Imported translate_any_variant(const Model& model, Storage& storage, const Request& request) {
  constexpr int kMostAttempts = 256;
  Route route{.is_extended = true};
  // For each answer, whether it is the second that was tried.
  std::vector<bool> is_second;
  for (int attempt = 1;; ++attempt) {
    try {
      return translate(model, storage, request, &route);
    } catch (const Error&) {
      is_second.resize(std::exchange(route.asked, 0));
      while (!is_second.empty() && is_second.back()) is_second.pop_back();
      if (is_second.empty() || attempt == kMostAttempts) throw;
      is_second.back() = true;
      route.answers.resize(is_second.size());
      route.answers.back().flip();
    }
  }
}

Imported translate(const Model& model, Storage& storage, const Request& request) {
  Survey(Import(model, storage)).refuse_unsupported();
  if (request.route) {
    Route route{*request.route};
    return translate(model, storage, request, &route);
  }
  try {
    return translate(model, storage, request, nullptr);
  } catch (const TooManyVariants&) {
    return translate_any_variant(model, storage, request);
  }
}

}  // namespace

Imported import_file(const std::filesystem::path& path, const Request& request) {
  Storage storage = Storage::from_file(path);
  if (runtime::Container::has_magic(storage.model_bytes()))
    fail("{} is a saved model, which `sessile.load` opens", path.string());
  Imported imported;
  storage.files().guard([&] {
    Model model;
    try {
      model = parse_model(storage.model_bytes());
    } catch (const Error& error) {
      fail("{}: {}", path.string(), error.what());
    }
    imported = translate(model, storage, request);
  });
  return imported;
}

Imported import_bytes(std::string bytes, const Request& request) {
  Storage storage = Storage::from_bytes(std::move(bytes));
  return translate(parse_model(storage.model_bytes()), storage, request);
}

Families supported_operators() { return Registry::standard().families(); }

}  // namespace sessile::onnx
