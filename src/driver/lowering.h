#pragma once

#include <functional>
#include <vector>

#include "loop/kernel_builder.h"
#include "runtime/program.h"

namespace sessile::driver {

struct Lowered {
  runtime::Program program;  ///< Without arenas.
  /// Distinct, and in the order of `runtime::Launch::kernel`.
  std::vector<loop::Function> functions;
};

using LowerKernel = std::function<loop::Launch(const plan::Kernel&, const plan::Plan&)>;

/// The program that carries out a plan, given a back end's schedules. `lower` is called from so
/// many threads, and the result does not depend on their number.
Lowered lower_plan(const plan::Plan& plan, const LowerKernel& lower, int threads = 1);

}  // namespace sessile::driver
