#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <variant>

#include "accelerators.h"
#include "arrays.h"
#include "aten.h"
#include "base/cpu_target.h"
#include "base/error.h"
#include "driver/model.h"
#include "driver/offload/accelerator.h"
#include "driver/report/peaks.h"
#include "driver/residue.h"
#include "gpu.h"
#include "graph/interpreter.h"
#include "graphs.h"
#include "onnx_files.h"
#include "opencl.h"
#include "pjrt.h"
#include "plan/planner.h"
#include "runtime/entropy.h"
#include "runtime/host/cores.h"
#include "saving.h"
#include "text.h"
#include "threads.h"
#include "tuning.h"

namespace sessile::python {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;

void translate(const std::exception_ptr& thrown, void* error_class) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    PyErr_SetObject(static_cast<PyObject*>(error_class), to_text(error.what()).ptr());
  } catch (const InternalError& error) {
    const std::string message = std::string("this is a bug in Sessile: ") + error.what();
    PyErr_SetObject(PyExc_RuntimeError, to_text(message).ptr());
  }
}

nb::list interpret(const graph::Graph& graph, const nb::list& arrays) {
  const BorrowedArrays inputs(arrays);
  std::vector<Tensor> outputs;
  {
    const Unlocked unlocked;
    // The interpreter's results may share memory with inputs and constants.
    for (const Tensor& result : graph::interpret(graph, inputs.tensors()))
      outputs.push_back(result.copy());
  }
  return to_arrays(std::move(outputs));
}

void compile(driver::Model* model, const graph::Graph& graph, driver::Options options,
             nb::handle observer) {
  if (!observer.is_none()) {
    options.observer = [observer](std::string_view stage, std::string_view text) {
      const Locked locked;
      observer(to_text(stage), to_text(text));
    };
  }
  const Unlocked unlocked;
  new (model) driver::Model(graph, options);
}

nb::list run(const driver::Model& model, const nb::list& arrays) {
  const BorrowedArrays inputs(arrays);
  std::vector<Tensor> outputs;
  {
    // A simulator takes locks, and compiles for new shapes.
    std::variant<std::monostate, Running, Unlocked> unlocked;
    model.is_offloaded() ? void(unlocked.emplace<Unlocked>()) : void(unlocked.emplace<Running>());
    outputs = model.run(inputs.tensors());
  }
  return to_arrays(std::move(outputs), &inputs);
}

nb::tuple run_with_room(const driver::Model& model, const nb::list& arrays,
                        runtime::Lengths lengths) {
  const BorrowedArrays inputs(arrays);
  std::vector<Tensor> outputs;
  {
    const Running running;
    outputs = model.run(inputs.tensors(), &lengths);
  }
  return nb::make_tuple(to_arrays(std::move(outputs), &inputs), lengths);
}

nb::list describe_extensions(const driver::Model& model) {
  nb::list described;
  for (const runtime::Extension& each : model.extensions())
    described.append(nb::make_tuple(each.input, each.output, each.axis));
  return described;
}

std::vector<double> profile(const driver::Model& model, const nb::list& arrays) {
  const BorrowedArrays inputs(arrays);
  const Unlocked unlocked;
  return model.profile(inputs.tensors());
}

nb::list describe_ports(const std::vector<driver::Port>& ports) {
  nb::list described;
  for (const auto& [name, type] : ports) described.append(describe(name, type));
  return described;
}

nb::str report(const driver::Model& model) {
  std::string text;
  {
    const Unlocked unlocked;
    text = model.report();
  }
  return to_text(text);
}

nb::dict describe_cpu(const std::string& variant) {
  const CpuTarget target = cpu_target(variant);
  nb::dict description;
  description["name"] = target.name;
  description["vector_bytes"] = target.vector_bytes;
  description["level1_bytes"] = target.level1_bytes;
  description["level2_bytes"] = target.level2_bytes;
  return description;
}

nb::dict measure_peaks(int threads) {
  driver::Peaks peaks;
  {
    const Unlocked unlocked;
    peaks = driver::measure_peaks(threads);
  }
  nb::dict description;
  description["flops_per_second"] = peaks.flops;
  description["bytes_per_second"] = peaks.bytes;
  return description;
}

void define(nb::module_& module) {
  // A model that is still referenced when Python exits is no fault.
  nb::set_leak_warnings(false);
  watch_exits_and_forks();
  nb::object error_class = nb::module_::import_("sessile._error").attr("Error");
  nb::register_exception_translator(translate, error_class.release().ptr());

  define_graphs(module);
  define_onnx_files(module);
  module.def("interpret", interpret, "graph"_a, "arrays"_a);

  using driver::Options;
  nb::class_<Options>(module, "Options")
      .def(nb::init())
      .def_rw("target", &Options::target)
      .def_rw("accelerator", &Options::accelerator)
      .def_rw("cpu_variant", &Options::cpu_variant)
      .def_rw("cpu_shrinkage", &Options::cpu_shrinkage)
      .def_rw("threads", &Options::threads)
      .def_rw("donated", &Options::donated)
      .def_rw("virtual_tensors", &Options::virtual_tensors)
      .def_rw("fuse_contractions", &Options::fuse_contractions)
      .def("cache_in",
           [](Options& self, const nb::bytes& path) { self.cache_directory = from_bytes(path); })
      .def("schedule_for_gpu", schedule_for_gpu, "architecture"_a, "processors"_a, "shared_bytes"_a,
           "allows_tf32"_a)
      .def_rw("tf32", &Options::tf32)
      .def_rw("successors", &Options::successors)
      .def_rw("share_memory", &Options::share_memory)
      .def_rw("bf16", &Options::bf16)
      .def_rw("schedules", &Options::schedules);

  nb::class_<driver::Model>(module, "Model")
      .def("__init__", compile, "graph"_a, "options"_a, "observer"_a.none(), nb::keep_alive<1, 4>())
      .def("inputs", [](const driver::Model& model) { return describe_ports(model.inputs()); })
      .def("outputs", [](const driver::Model& model) { return describe_ports(model.outputs()); })
      .def("donors", &driver::Model::donors)
      .def("knobs", &driver::Model::knobs)
      .def("extensions", describe_extensions)
      .def("run", run)
      .def("run_with_room", run_with_room)
      .def("profile", profile)
      .def("report", report);

  module.def("pass_names", plan::pass_names);
  module.def("known_cpu_variants", known_cpu_targets);
  module.def("runnable_cpu_variants", runnable_cpu_targets);
  module.def("seed_draws", runtime::seed_draws, nb::arg().none());
  module.def("default_threads", runtime::available_cores);
  module.def("describe_cpu", describe_cpu, "variant"_a);
  module.def("measure_peaks", measure_peaks, "threads"_a);
  define_accelerators(module);
  define_aten(module);
  define_gpu(module);
  define_opencl(module);
  define_pjrt(module);
  define_saving(module);
  define_tuning(module);
  // Loading has read LLVM's relocations and run its initialisers, which are not needed again.
  driver::release_compiler_memory();
}

}  // namespace
}  // namespace sessile::python

NB_MODULE(_native, module) { sessile::python::define(module); }
