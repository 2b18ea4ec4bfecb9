#include "saving.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "driver/saving.h"
#include "text.h"
#include "threads.h"

namespace sessile::python {
namespace {

namespace nb = nanobind;
using runtime::Container;

/// In pieces, so that a weight is never in memory twice and Ctrl-C is heard.
runtime::Sink sink_of(nb::handle write) {
  return [write](std::string_view bytes) {
    constexpr size_t kPiece = 4 << 20;
    const Locked locked;
    for (size_t start = 0; start < bytes.size(); start += kPiece) {
      write(nb::bytes(bytes.data() + start, std::min(kPiece, bytes.size() - start)));
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    }
  };
}

void save(const graph::Graph& graph, const driver::Options& options, std::string settings,
          bool is_portable, nb::handle write) {
  const Unlocked unlocked;
  driver::save(graph, options, std::move(settings), is_portable, sink_of(write));
}

}  // namespace

void define_saving(nb::module_& module) {
  using WithoutGil = nb::call_guard<Unlocked>;
  nb::class_<Container>(module, "SavedModel")
      .def_static("open", [](const nb::bytes& path) { return Container::open(from_bytes(path)); })
      .def_static("from_bytes",
                  [](const nb::bytes& bytes) {
                    return Container::from_bytes({bytes.c_str(), bytes.size()});
                  })
      .def("settings", [](const Container& self) { return to_text(driver::settings_of(self)); })
      .def("graph", driver::graph_of, WithoutGil())
      .def("model", driver::model_of, WithoutGil())
      .def("write", [](const Container& self, nb::handle write) { self.write(sink_of(write)); });
  module.def("save", save);
}

}  // namespace sessile::python
