#pragma once

#include <nanobind/nanobind.h>

namespace sessile::python {

void define_onnx_files(nanobind::module_& module);

}  // namespace sessile::python
