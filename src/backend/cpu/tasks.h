#pragma once

#include "backend/cpu/run_sizes.h"
#include "backend/cpu/schedule.h"
#include "backend/cpu/tiling.h"

namespace sessile::cpu {

/// A kernel cut into pieces. The stages are one piece's, with its variables free.
struct Tasks {
  std::vector<Expr> variables;
  std::vector<plan::Stage> stages;
  /// Counts through the pieces. A task takes several where open sizes turn out small.
  Tile bundle;
  /// How many values of the kernel's shared variables a piece covers at most.
  Expr shared_count = 1;
  /// The variable that counts through them.
  Expr row;
  RunSizes sizes;
  /// Why the kernel is cut so, for reports.
  std::string reason;
};

/// `products` has an entry for each stage.
Tasks cut_into_tasks(const plan::Kernel& kernel,
                     const std::vector<std::optional<Product>>& products, const plan::Plan& plan,
                     const Machine& machine);

}  // namespace sessile::cpu
