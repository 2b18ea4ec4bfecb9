#pragma once

#include <nanobind/nanobind.h>

namespace sessile::python {

/// Adds the functions that list OpenCL devices and print OpenCL C.
void define_opencl(nanobind::module_& module);

}  // namespace sessile::python
