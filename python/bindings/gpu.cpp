#include "gpu.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "arrays.h"
#include "backend/gpu/cuda/headers.h"
#include "base/error.h"
#include "driver/pipeline.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/library.h"
#include "runtime/cuda/nvrtc.h"
#include "runtime/cuda/queue.h"
#include "threads.h"

namespace sessile::python {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;
using Imported = nb::ndarray<nb::ro, nb::device::cuda>;

struct KeptTensor {
  Tensor tensor;
};

nb::dlpack::dtype dlpack_type(ElementType type) {
  using Code = nb::dlpack::dtype_code;
  Code code = is_signed_integer(type) ? Code::Int : Code::UInt;
  if (type == ElementType::boolean) code = Code::Bool;
  if (is_float(type)) code = type == ElementType::bfloat16 ? Code::Bfloat : Code::Float;
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(type)), 1};
}

Tensor borrow(const Imported& array, const driver::Port& port) {
  Tensor tensor{
      port.type.element,
      {array.shape_ptr(), array.shape_ptr() + array.ndim()},
      {std::shared_ptr<void>(), static_cast<std::byte*>(const_cast<void*>(array.data()))}};
  if (array.dtype() != dlpack_type(tensor.type)) {
    for (int number = 0; number <= static_cast<int>(ElementType::float64); ++number) {
      const auto found = static_cast<ElementType>(number);
      if (array.dtype() == dlpack_type(found))
        fail("input '{}' must be {}, but is {}", port.name, name_of(tensor.type), name_of(found));
    }
    fail("input '{}' must be {}, but has a type that is not supported", port.name,
         name_of(tensor.type));
  }
  int64_t stride = 1;
  for (size_t axis = array.ndim(); axis-- > 0; stride *= tensor.shape[axis]) {
    if (array.size() > 0 && array.shape(axis) > 1 && array.stride(axis) != stride) {
      fail("input '{}' is on the GPU, where it must be contiguous", port.name);
    }
  }
  return tensor;
}

nb::object hand_over(Tensor tensor) {
  const std::vector<size_t> shape(tensor.shape.begin(), tensor.shape.end());
  std::byte* elements = tensor.data.get();
  const nb::capsule owner(new runtime::Memory(std::move(tensor.data)), [](void* memory) noexcept {
    delete static_cast<runtime::Memory*>(memory);
  });
  return nb::ndarray<nb::array_api>(elements, shape.size(), shape.data(), owner, nullptr,
                                    dlpack_type(tensor.type), nb::device::cuda::value, 0)
      .cast();
}

/// Only the caller can keep a donated input alive, so its position stands for it.
std::optional<int> donor_of(const driver::Model& model, const Tensor& output, size_t position) {
  if (output.data.use_count() != 0) return std::nullopt;
  for (const runtime::Extension& extension : model.extensions()) {
    if (extension.output == position) return extension.input;
  }
  return model.donors()[position];
}

/// Gives the outputs, and an object that keeps the inputs alive.
nb::tuple run_on_gpu(const driver::Model& model, std::vector<Imported> arrays, bool checks) {
  std::vector<Tensor> tensors;
  for (const Imported& array : arrays)
    tensors.push_back(borrow(array, model.inputs().at(tensors.size())));
  {
    const Running running;
    tensors = model.run_on_device(tensors, {.checks = checks});
  }
  nb::list outputs;
  for (Tensor& tensor : tensors) {
    const auto donor = donor_of(model, tensor, outputs.size());
    outputs.append(donor ? nb::int_(*donor) : hand_over(std::move(tensor)));
  }
  return nb::make_tuple(outputs,
                        nb::capsule(new std::vector(std::move(arrays)), [](void* inputs) noexcept {
                          delete static_cast<std::vector<Imported>*>(inputs);
                        }));
}

/// As the deleter of some memory, it holds the framework's tensor which that is.
struct Lent {
  PyObject* tensor;
  int64_t rows;

  void operator()(std::byte* /*address*/) const {
    const nb::gil_scoped_acquire locked;
    Py_DECREF(tensor);
  }
};

/// `allocate` takes the name of a type and a shape, and gives a tensor and its address.
nb::tuple run_on_stream(const driver::Model& model, const std::vector<uintptr_t>& addresses,
                        std::vector<std::vector<int64_t>> shapes, uintptr_t stream,
                        const nb::callable& allocate, runtime::Lengths lengths, bool checks) {
  std::vector<Tensor> tensors;
  for (size_t position = 0; position < addresses.size(); ++position) {
    tensors.push_back({model.inputs().at(position).type.element,
                       std::move(shapes.at(position)),
                       {std::shared_ptr<void>(), std::bit_cast<std::byte*>(addresses[position])}});
  }
  const auto lend = [&](ElementType type, std::span<const int64_t> shape) {
    const Locked locked;
    const nb::object lent = allocate(name_of(type), std::vector(shape.begin(), shape.end()));
    return runtime::Memory(std::bit_cast<std::byte*>(nb::cast<uintptr_t>(lent[1])),
                           Lent{nb::object(lent[0]).release().ptr(), shape.empty() ? 0 : shape[0]});
  };
  {
    const Running running;
    tensors = model.run_on_device(tensors, {lend, std::bit_cast<void*>(stream), false, checks},
                                  lengths.empty() ? nullptr : &lengths);
  }
  nb::list outputs;
  for (const Tensor& tensor : tensors) {
    if (const auto donor = donor_of(model, tensor, outputs.size())) {
      outputs.append(*donor);
      continue;
    }
    const Lent* lent = std::get_deleter<Lent>(tensor.data);
    ensure(lent != nullptr, "an output does not lie in the caller's memory");
    // A loop's results may have room for more trips.
    const nb::handle whole(lent->tensor);
    outputs.append(tensor.shape.empty() || tensor.shape[0] == lent->rows
                       ? nb::borrow(whole)
                       : nb::object(whole[nb::slice(tensor.shape[0])]));
  }
  return nb::make_tuple(outputs, lengths);
}

/// For any GPU target. Inputs are arrays, or tensors that an earlier call left on the device. All
/// outputs but one are left there.
nb::tuple run_keeping(const driver::Model& model, const nb::list& inputs, runtime::Lengths lengths,
                      size_t fetched) {
  nb::list arrays;
  std::vector<Tensor> tensors;
  for (const nb::handle input : inputs) {
    tensors.push_back(nb::isinstance<KeptTensor>(input) ? nb::cast<KeptTensor&>(input).tensor
                                                        : Tensor());
    if (!tensors.back().data) arrays.append(input);
  }
  const BorrowedArrays borrowed(arrays);
  {
    const Running running;
    const auto courier = model.courier();
    auto next = borrowed.tensors().begin();
    for (Tensor& tensor : tensors) {
      if (!tensor.data) tensor = courier->upload(*next++);
    }
    tensors = model.run_on_device(tensors, {.waits = true}, &lengths);
    tensors.at(fetched) = courier->download(tensors.at(fetched));
  }
  nb::list outputs;
  for (Tensor& tensor : tensors) {
    outputs.append(outputs.size() == fetched ? nb::object(to_arrays({std::move(tensor)})[0])
                                             : nb::cast(KeptTensor{std::move(tensor)}));
  }
  return nb::make_tuple(outputs, lengths);
}

nb::list describe_gpus() {
  nb::list gpus;
  for (const runtime::cuda::GpuDescription& gpu :
       describe_gpus(runtime::cuda::installed_driver())) {
    nb::dict description;
    description["name"] = gpu.name;
    description["architecture"] = fmt::format("sm_{}", gpu.architecture);
    description["processors"] = gpu.processors;
    description["memory_bytes"] = gpu.memory_bytes;
    if (const auto driver = runtime::cuda::driver_version())
      description["driver"] = fmt::format("CUDA {}.{}", driver->major, driver->minor);
    gpus.append(description);
  }
  return gpus;
}

std::map<std::string, std::string> cuda_sources(const graph::Graph& graph,
                                                const driver::Options& options, int architecture) {
  const Unlocked unlocked;
  std::map<std::string, std::string> files;
  for (const auto& [name, text] : gpu::cuda_headers()) files[name] = text;
  const auto kernels =
      driver::translate_to_cuda(graph, options, gpu::typical_target(architecture)).kernels;
  for (size_t number = 0; number < kernels.size(); ++number) {
    const runtime::cuda::Kernel& kernel = kernels[number];
    files[fmt::format("kernel_{}.cu", number)] =
        fmt::format("// For sm_{}, with {} bytes of dynamic shared memory.\n{}", architecture,
                    kernel.shared_bytes, kernel.code);
  }
  return files;
}

std::string cuda_build_log(const std::string& source, int architecture) {
  const Unlocked unlocked;
  return runtime::cuda::compile(source, gpu::cuda_headers(), architecture).log;
}

}  // namespace

void schedule_for_gpu(driver::Options& options, int architecture, int processors,
                      int64_t shared_bytes, bool allows_tf32) {
  options.gpu = {.architecture = architecture,
                 .processors = processors,
                 .shared_bytes = shared_bytes,
                 .allows_tf32 = allows_tf32};
}

void define_gpu(nb::module_& module) {
  module.def("newest_usable_cuda", runtime::cuda::newest_usable_toolkit);
  module.def("run_on_gpu", run_on_gpu, "model"_a, "capsules"_a.noconvert(), "checks"_a);
  module.def("run_on_stream", run_on_stream);
  nb::class_<KeptTensor>(module, "KeptTensor").doc() = "It lies on a GPU.";
  module.def("run_keeping", run_keeping);
  module.def("synchronize", [](const driver::Model& model) {
    const Running running;
    model.synchronize();
  });
  using runtime::cuda::Milestone;
  nb::class_<Milestone>(module, "Milestone")
      .def("__init__",
           [](Milestone* self) {
             static const auto kContext =
                 runtime::cuda::Context::primary(runtime::cuda::installed_driver());
             new (self) Milestone(kContext);
           })
      .def("is_reached", &Milestone::is_reached)
      .def("precede", [](const Milestone& self, uintptr_t stream) {
        self.precede(std::bit_cast<void*>(stream));
      });
  module.def("describe_gpus", describe_gpus);
  module.def("cuda_sources", cuda_sources, "graph"_a, "options"_a, "architecture"_a);
  module.def("cuda_build_log", cuda_build_log, "source"_a, "architecture"_a);
}

}  // namespace sessile::python
