#pragma once

#include <nanobind/nanobind.h>

#include "driver/model.h"

namespace sessile::python {

void schedule_for_gpu(driver::Options& options, int architecture, int processors,
                      int64_t shared_bytes, bool allows_tf32);

/// Adds the functions that list GPUs, print CUDA, and run a model on tensors in a GPU's memory.
void define_gpu(nanobind::module_& module);

}  // namespace sessile::python
