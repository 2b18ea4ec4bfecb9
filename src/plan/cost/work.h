#pragma once

#include "plan/ir/plan.h"

namespace sessile::plan {

/// A stage that only moves data.
struct Copy {
  std::string tensor;
  Expr bytes;  ///< Read and written.
  std::string reason;
};

/// Figures for reports, in terms of symbols.
struct Work {
  Expr flops;
  Expr bytes;
  bool only_moves_data = false;
  std::vector<Copy> copies;
};
Work work_of(const Kernel& kernel, const Plan& plan);

}  // namespace sessile::plan
