// What ONNX files hold beside a graph: a model's declarations, and single tensors.

#include "onnx_files.h"

#include "arrays.h"
#include "base/error.h"
#include "frontend/onnx/storage.h"
#include "text.h"

namespace sessile::python {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;

nb::object describe_shape(const onnx::ValueInfo& port) {
  if (!port.shape) return nb::none();
  nb::list shape;
  for (const auto& [size, name] : *port.shape) {
    shape.append(size >= 0      ? nb::cast(size)
                 : name.empty() ? nb::none()
                                : nb::object(to_text(name)));
  }
  return shape;
}

nb::list describe_ports(const std::vector<onnx::ValueInfo>& ports) {
  nb::list list;
  for (const onnx::ValueInfo& port : ports) {
    list.append(
        nb::make_tuple(to_text(port.name), port.data_type, port.is_sequence, describe_shape(port)));
  }
  return list;
}

nb::dict describe(const onnx::Model& model) {
  nb::dict properties;
  for (const auto& [key, value] : model.properties) properties[to_text(key)] = to_text(value);
  nb::list weights;
  for (const onnx::TensorMessage& weight : model.graph.initializers)
    weights.append(to_text(weight.name));
  nb::dict result;
  result["inputs"] = describe_ports(model.graph.inputs);
  result["outputs"] = describe_ports(model.graph.outputs);
  result["weights"] = weights;
  result["metadata"] = nb::make_tuple(to_text(model.producer), to_text(model.graph.name),
                                      to_text(model.domain), to_text(model.description),
                                      to_text(model.graph.description), model.version, properties);
  return result;
}

/// An error names the file, if there is one.
void read(const nb::bytes& source, bool is_path,
          const std::function<void(onnx::Storage&)>& action) {
  onnx::Storage storage = is_path ? onnx::Storage::from_file(from_bytes(source))
                                  : onnx::Storage::from_bytes(from_bytes(source));
  try {
    storage.files().guard([&] { action(storage); });
  } catch (const Error& error) {
    if (!is_path) throw;
    fail("{}: {}", from_bytes(source), error.what());
  }
}

nb::dict describe_model(const nb::bytes& source, bool is_path) {
  nb::dict result;
  read(source, is_path, [&](onnx::Storage& storage) {
    result = describe(onnx::parse_model(storage.model_bytes()));
  });
  return result;
}

nb::object read_tensor(const nb::bytes& path) {
  nb::object result;
  read(path, true, [&](onnx::Storage& storage) {
    const onnx::TensorMessage message = onnx::parse_tensor_file(storage.model_bytes());
    const ops::SmallType* small = onnx::small_type(message.data_type);
    const nb::list arrays = to_arrays({storage.read(message).copy()});
    result = nb::make_tuple(to_text(message.name), arrays[0], to_text(small ? small->name : ""));
  });
  return result;
}

}  // namespace

void define_onnx_files(nb::module_& module) {
  module.def("describe_onnx", describe_model, "source"_a, "is_path"_a);
  module.def("read_onnx_tensor", read_tensor, "path"_a);
}

}  // namespace sessile::python
