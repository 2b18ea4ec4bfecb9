#include "pjrt.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "pjrt/plugin.h"
#include "runtime/listener.h"
#include "threads.h"

namespace sessile::python {
namespace {

namespace nb = nanobind;

/// JAX would report Ctrl-C as an error of its own, which a program may catch and go on from.
void repeat_interruption(const std::exception& error) {
  const Locked locked;
  const auto* raised = dynamic_cast<const nb::python_error*>(&error);
  if (raised != nullptr && raised->matches(PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
}

void deliver(const Tensor& message) {
  const Locked locked;
  nb::module_::import_("sessile._messages")
      .attr("deliver")(nb::bytes(message.data.get(), message.bytes()));
}

nb::capsule start_plugin(const nb::callable& compile, pjrt::Version version) {
  runtime::listener = deliver;
  const auto compiler = [compile](std::string_view bytecode) -> pjrt::Compiled {
    const Locked locked;
    try {
      const nb::object given = compile(nb::bytes(bytecode.data(), bytecode.size()));
      return {nb::cast<const driver::Model&>(given[0]), nb::cast<std::string>(given[1]),
              nb::cast<std::vector<int>>(given[2]), nb::cast<std::vector<int>>(given[3])};
    } catch (const nb::python_error& error) {
      if (!error.matches(nb::module_::import_("sessile._error").attr("Error"))) throw;
      throw Error(nb::str(error.value()).c_str());
    }
  };
  return {pjrt::start_plugin(compiler, version, repeat_interruption), "pjrt_c_api"};
}

}  // namespace

void define_pjrt(nb::module_& module) { module.def("start_pjrt_plugin", start_plugin); }

}  // namespace sessile::python
