// Where graphs come from: ONNX, HLO, index notation and differentiation.

#include "graphs.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>

#include "arrays.h"
#include "autodiff/gradient.h"
#include "base/disk_cache.h"
#include "frontend/hlo/importer.h"
#include "frontend/onnx/importer.h"
#include "frontend/tile/program.h"
#include "graph/copy.h"
#include "graph/excerpt.h"
#include "graph/last_position.h"
#include "text.h"
#include "threads.h"

namespace sessile::python {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;
using Names = std::vector<std::string>;

/// Tensors by name, for parameters that are to become constants.
struct Weights {
  std::map<std::string, Tensor> tensors;
};

nb::list graph_inputs(const graph::Graph& graph) {
  nb::list ports;
  for (const graph::NodeId node : graph.parameters()) {
    ports.append(describe(graph[node].as<graph::Parameter>()->name, graph[node].type));
  }
  return ports;
}

nb::list graph_outputs(const graph::Graph& graph) {
  nb::list ports;
  for (const auto& [name, node] : graph.outputs()) ports.append(describe(name, graph[node].type));
  return ports;
}

nb::tuple import_onnx(const nb::bytes& source, bool is_path, const nb::dict& shapes, Names lifted,
                      const std::vector<std::string>& unshared,
                      std::optional<std::vector<bool>> route) {
  static constexpr std::array kCoverages = {"all", "usual", "one", "question"};
  onnx::Request request{
      {}, std::move(lifted), {unshared.begin(), unshared.end()}, std::move(route)};
  for (const auto [name, shape] : shapes)
    request.shapes[nb::cast<std::string>(name)] = nb::cast<std::vector<int64_t>>(shape);
  std::string bytes = from_bytes(source);
  onnx::Imported imported;
  {
    const Unlocked unlocked;
    imported =
        is_path ? onnx::import_file(bytes, request) : onnx::import_bytes(std::move(bytes), request);
  }
  nb::list files;
  for (const std::string& file : imported.external_files)
    files.append(nb::bytes(file.data(), file.size()));
  nb::dict encodings;
  for (const auto& [name, type] : imported.encodings) encodings[to_text(name)] = type;
  nb::list defaults;
  for (const std::string& name : imported.defaults) defaults.append(to_text(name));
  return nb::make_tuple(std::move(imported.graph), Weights{std::move(imported.lifted)}, files,
                        imported.structure, encodings, defaults,
                        kCoverages.at(static_cast<size_t>(imported.coverage)));
}

nb::tuple import_hlo(const nb::bytes& source, std::map<std::string, std::vector<int64_t>> shapes,
                     bool is_for_xla) {
  const std::string_view text(source.c_str(), source.size());
  hlo::Imported imported;
  {
    const Unlocked unlocked;
    imported = hlo::import_text(text, {std::move(shapes), is_for_xla});
  }
  nb::dict encodings;
  for (const auto& [name, type] : imported.encodings) encodings[to_text(name)] = type;
  return nb::make_tuple(std::move(imported.graph), to_text(imported.name), imported.donated,
                        imported.complex, digest_of(text), encodings);
}

void copy_weights(Weights* weights, const Names& names, const nb::list& arrays) {
  const BorrowedArrays borrowed(arrays);
  new (weights) Weights();
  for (size_t position = 0; position < names.size(); ++position)
    weights->tensors[names[position]] = borrowed.tensors().at(position).copy();
}

nb::list notation_inputs(const tile::Program& program) {
  nb::list inputs;
  for (const auto& [name, type, is_size] : program.inputs())
    inputs.append(nb::make_tuple(name, type ? dtype_of(*type) : nb::none(), is_size));
  return inputs;
}

using Described = std::tuple<nb::handle, std::vector<int64_t>, std::optional<int64_t>>;

nb::tuple lower(const tile::Program& program, const std::vector<Described>& described,
                bool may_pad) {
  std::vector<tile::Argument> arguments;
  for (const auto& [dtype, shape, size] : described)
    arguments.push_back({{element_type_of(dtype), {shape.begin(), shape.end()}}, size});
  tile::Lowered lowered;
  {
    const Unlocked unlocked;
    lowered = program.lower(arguments, may_pad);
  }
  return nb::make_tuple(std::move(lowered.graph), lowered.assumes_finite);
}

graph::Graph differentiate(const graph::Graph& graph, Names parameters, Names gradients,
                           Names cotangents) {
  const Unlocked unlocked;
  return autodiff::differentiate(
      graph, {std::move(parameters), std::move(gradients), std::move(cotangents)});
}

}  // namespace

nb::tuple describe(const std::string& name, const graph::TensorType& type) {
  nb::list shape;
  for (const Expr& extent : type.shape) {
    if (const auto fixed = extent.constant()) {
      shape.append(*fixed);
    } else {
      shape.append(to_text(to_string(extent)));
    }
  }
  return nb::make_tuple(to_text(name), dtype_of(type.element), nb::tuple(shape));
}

void define_graphs(nb::module_& module) {
  nb::class_<graph::Graph>(module, "Graph")
      .def("with_last_position", graph::with_last_position)
      .def("with_required_sizes", graph::with_required_sizes)
      .def("inputs", graph_inputs)
      .def("outputs", graph_outputs)
      .def("__len__", &graph::Graph::size)
      .def("excerpt", graph::excerpt)
      .def("with_fixed_draws", graph::with_fixed_draws)
      .def("differentiate", differentiate, "parameters"_a, "gradients"_a, "cotangents"_a)
      .def("with_constants", [](const graph::Graph& graph, const Weights& weights) {
        return graph::with_constants(graph, weights.tensors);
      });
  nb::class_<Weights>(module, "Weights").def("__init__", copy_weights, "names"_a, "arrays"_a);
  nb::class_<tile::Program>(module, "Notation")
      .def("__init__", [](tile::Program* program,
                          const nb::bytes& text) { new (program) tile::Program(from_bytes(text)); })
      .def("inputs", notation_inputs)
      .def("outputs", &tile::Program::outputs)
      .def("lower", lower, "arguments"_a, "may_pad"_a);
  module.def("import_onnx", import_onnx, "source"_a, "is_path"_a, "shapes"_a, "lifted"_a,
             "unshared"_a = std::vector<std::string>(), "route"_a = nb::none());
  module.def("import_hlo", import_hlo, "text"_a, "shapes"_a, "is_for_xla"_a);
  module.def("supported_hlo_operations", hlo::supported_operations);
  module.def("supported_operators", onnx::supported_operators);
}

}  // namespace sessile::python
