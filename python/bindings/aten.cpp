// What the back end of torch.compile needs: the importer, and memory by its address.

#include "aten.h"

#include <dlfcn.h>
#include <nanobind/operators.h>
#include <nanobind/stl/complex.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>
#include <xxhash.h>

#include "arrays.h"
#include "base/error.h"
#include "driver/model.h"
#include "frontend/aten/importer.h"
#include "ops/movement.h"
#include "runtime/host/device.h"
#include "threads.h"

namespace sessile::python {
namespace {

namespace nb = nanobind;
using aten::Importer;
using Sizes = std::vector<int64_t>;

pid_t importing_process = 0;

aten::Argument to_argument(nb::handle given) {
  if (given.is_none()) return {};
  if (nb::isinstance<ops::Value>(given)) return {nb::cast<ops::Value>(given)};
  if (nb::isinstance<aten::Number>(given)) return {nb::cast<aten::Number>(given)};
  if (nb::isinstance<ops::Complex>(given)) return {nb::cast<ops::Complex>(given)};
  if (PyComplex_Check(given.ptr())) return {nb::cast<std::complex<double>>(given)};
  if (nb::isinstance<nb::bool_>(given)) return {nb::cast<bool>(given)};
  if (nb::isinstance<nb::float_>(given)) return {nb::cast<double>(given)};
  if (nb::isinstance<nb::str>(given)) return {nb::cast<std::string>(given)};
  if (nb::isinstance<nb::list>(given)) {
    std::vector<aten::Argument> items;
    for (const nb::handle item : given) items.push_back(to_argument(item));
    return {std::move(items)};
  }
  Expr size;
  if (!nb::try_cast(given, size)) fail("the argument {} is not supported", nb::repr(given).c_str());
  return {size};
}

/// `arguments` holds (name, value, whether that is the default), and `results` (dtype, shape) or
/// None. `gives_complex` is None unless the call has complex numbers.
nb::list apply(Importer& importer, std::string_view name, const std::string& origin,
               const nb::list& arguments, const nb::list& results,
               std::optional<bool> gives_complex) {
  aten::Arguments named;
  for (const nb::handle each : arguments)
    named[nb::cast<std::string>(each[0])] = {to_argument(each[1]).value, nb::cast<bool>(each[2])};
  aten::Expected expected;
  for (const nb::handle each : results) {
    auto& type = expected.emplace_back();
    if (!each.is_none()) type = {element_type_of(each[0]), nb::cast<Shape>(each[1])};
  }
  nb::list values;
  if (gives_complex) {
    for (const ops::Complex& z :
         importer.apply_complex(name, origin, named, expected, *gives_complex))
      values.append(z.imaginary ? nb::cast(z) : nb::cast(z.real));
    return values;
  }
  for (const ops::Value& value : importer.apply(name, origin, named, expected))
    values.append(value ? nb::cast(value) : nb::none());
  return values;
}

Tensor borrowed(ElementType type, Sizes shape, uintptr_t address) {
  return {type, std::move(shape), {std::shared_ptr<void>(), reinterpret_cast<std::byte*>(address)}};
}

/// Null if PyTorch has no OpenMP, and in a forked child, where its threads are gone.
const runtime::Team* pytorch_team() {
  static const runtime::Team kTeam = [] {
    void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) return runtime::Team();
    return runtime::Team{
        reinterpret_cast<decltype(runtime::Team::parallel)>(dlsym(library, "GOMP_parallel")),
        reinterpret_cast<int (*)()>(dlsym(library, "omp_get_thread_num"))};
  }();
  return kTeam.parallel != nullptr && kTeam.thread_number != nullptr &&
                 getpid() == importing_process
             ? &kTeam
             : nullptr;
}

/// The outputs go to `destinations`, which have their shapes.
void run_at(const driver::Model& model, const std::vector<uintptr_t>& addresses,
            std::vector<Sizes> shapes, const std::vector<uintptr_t>& destinations,
            std::vector<Sizes> result_shapes) {
  const auto borrow_all = [](const std::vector<driver::Port>& ports,
                             const std::vector<uintptr_t>& starts, std::vector<Sizes>& sizes) {
    std::vector<Tensor> tensors;
    for (size_t position = 0; position < ports.size(); ++position) {
      const Tensor& tensor = tensors.emplace_back(borrowed(
          ports[position].type.element, std::move(sizes.at(position)), starts.at(position)));
      if (!tensor.data && tensor.size() != 0) fail("a tensor has elements, but no memory for them");
    }
    return tensors;
  };
  const std::vector<Tensor> inputs = borrow_all(model.inputs(), addresses, shapes);
  const std::vector<Tensor> wanted = borrow_all(model.outputs(), destinations, result_shapes);
  const Running running;
  const runtime::TeamScope scope(pytorch_team());
  for (const Tensor& tensor : wanted) runtime::prefer_huge_pages(tensor.data.get(), tensor.bytes());
  const std::vector<Tensor> outputs = model.run(inputs, nullptr, wanted);
  for (size_t position = 0; position < outputs.size(); ++position) {
    const Tensor& output = outputs[position];
    ensure(output.shape == wanted[position].shape,
           "a result does not have the shape that was traced");
    if (output.data != wanted[position].data)
      std::copy_n(output.data.get(), output.bytes(), wanted[position].data.get());
  }
}

/// Of ranges of memory, each an address and a length.
uint64_t digest_memory(const std::vector<std::pair<uintptr_t, size_t>>& ranges) {
  uint64_t digest = 0;
  for (const auto& [address, bytes] : ranges)
    digest = XXH3_64bits_withSeed(reinterpret_cast<const std::byte*>(address), bytes, digest);
  return digest;
}

}  // namespace

void define_aten(nb::module_& module) {
  importing_process = getpid();
  nb::class_<Expr>(module, "Size")
      .def(nb::init_implicit<int64_t>())
      .def(nb::self + nb::self)
      .def(nb::self * nb::self)
      .def("__mod__", [](const Expr& left, const Expr& right) { return left % right; })
      .def("__floordiv__", [](const Expr& left, const Expr& right) { return left / right; })
      .def("minimum", [](const Expr& left, const Expr& right) { return minimum(left, right); })
      .def("maximum", [](const Expr& left, const Expr& right) { return maximum(left, right); })
      .def("is_positive", [](const Expr& size) { return is_nonnegative(size - 1); });
  nb::class_<ops::Value>(module, "Value")
      .def("transposed", ops::transpose)
      .def("untransposed", ops::untranspose)
      .def("strided", aten::strided);
  nb::class_<ops::Complex>(module, "Complex")
      .def_static("of_pairs", ops::Complex::of_pairs)
      .def("pairs", &ops::Complex::pairs);
  nb::class_<aten::Number>(module, "Number")
      .def("__init__",
           [](aten::Number* number, const ops::Value& value) { new (number) aten::Number{value}; });
  nb::class_<Importer>(module, "AtenImporter")
      .def(nb::init())
      .def("size", [](Importer& importer, const std::string& name, int64_t lower,
                      int64_t upper) { return importer.size(name, {lower, upper}); })
      .def("input",
           [](Importer& importer, const std::string& name, nb::handle dtype, const Shape& shape) {
             return importer.input(name, {element_type_of(dtype), shape});
           })
      .def("constant",
           [](Importer& importer, nb::handle dtype, Sizes shape, uintptr_t address) {
             // An empty tensor has no address.
             if (address == 0)
               return importer.constant(Tensor::zeros(element_type_of(dtype), shape));
             return importer.constant(borrowed(element_type_of(dtype), std::move(shape), address));
           })
      .def("apply", apply, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("output", &Importer::output)
      .def("finish", &Importer::finish);
  module.def("supported_aten_operators", aten::supported_operators);
  module.def("run_at", run_at);
  module.def("digest_memory", digest_memory);
}

}  // namespace sessile::python
