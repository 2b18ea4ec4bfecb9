#pragma once

#include <nanobind/nanobind.h>

#include "driver/model.h"

namespace sessile::python {

/// Adds the functions that list GPUs, print CUDA, and run a model on tensors in a GPU's memory.
void schedule_for_gpu(driver::Options& options, int architecture, int processors,
                      int64_t shared_bytes, int library, bool allows_tf32);

void define_gpu(nanobind::module_& module);

}  // namespace sessile::python
