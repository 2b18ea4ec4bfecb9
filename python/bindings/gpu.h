#pragma once

#include <nanobind/nanobind.h>

namespace sessile::python {

/// Adds the functions that list GPUs, print CUDA, and run a model on tensors in a GPU's memory.
void define_gpu(nanobind::module_& module);

}  // namespace sessile::python
