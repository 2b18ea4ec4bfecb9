#pragma once

#include "base/cpu_target.h"
#include "loop/kernel_builder.h"
#include "plan/planner.h"

namespace sessile::cpu {

struct Machine {
  CpuTarget target;
  int threads = 1;
  /// For tests: the target's caches, and the work that is worth a task, are so many times too
  /// small.
  int shrinkage = 1;
};

plan::Options planner_options(const Machine& machine);

/// Adds the kernels that put operands in the order in which schedules read them, in this plan and
/// in those nested in it. It runs once, before `lower`.
void pack_operands(plan::Plan& plan, const Machine& machine);

/// Tiles and vectorises a kernel. Its tasks may run in any order, and run best when each thread
/// takes a consecutive range of them.
loop::Launch lower(const plan::Kernel& kernel, const plan::Plan& plan, const Machine& machine);

}  // namespace sessile::cpu
