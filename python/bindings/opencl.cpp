#include "opencl.h"

#include <fmt/core.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include "backend/gpu/opencl/prelude.h"
#include "driver/pipeline.h"
#include "runtime/opencl/devices.h"
#include "threads.h"

namespace sessile::python {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;

nb::list describe_opencl_devices() {
  nb::list devices;
  for (const runtime::opencl::DeviceDescription& device : runtime::opencl::installed_devices()) {
    nb::dict description;
    description["name"] = device.name;
    description["platform"] = device.platform;
    description["is_gpu"] = device.is_gpu;
    description["processors"] = device.processors;
    description["memory_bytes"] = device.memory_bytes;
    description["has_float64"] = device.has_float64;
    devices.append(description);
  }
  return devices;
}

std::map<std::string, std::string> opencl_sources(const graph::Graph& graph,
                                                  const driver::Options& options) {
  const Unlocked unlocked;
  std::map<std::string, std::string> files{{"sessile.h", std::string(gpu::opencl_prelude())}};
  const auto kernels = driver::translate_to_opencl(graph, options, gpu::kOpenclTarget).kernels;
  for (size_t number = 0; number < kernels.size(); ++number) {
    files[fmt::format("kernel_{}.cl", number)] =
        "#include \"sessile.h\"\n\n" + kernels[number].source;
  }
  return files;
}

}  // namespace

void define_opencl(nb::module_& module) {
  module.def("describe_opencl_devices", describe_opencl_devices);
  module.def("opencl_device_name", [](const std::string& target) {
    const auto& device = choose_device(runtime::opencl::installed_devices(), target);
    return fmt::format("{} ({})", device.name, device.platform);
  });
  module.def("opencl_sources", opencl_sources, "graph"_a, "options"_a);
}

}  // namespace sessile::python
