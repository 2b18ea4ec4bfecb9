#pragma once

#include "plan/ir/plan.h"

namespace sessile::plan {

/// The cost model for moving data, before layouts are chosen. Costs are in bytes: those that a
/// stage moves, weighted by how much of each cache line it uses, and the equivalent of its guards.
class Traffic {
 public:
  /// Predicts the axis that each buffer will have innermost. The plan must outlive this.
  explicit Traffic(const Plan& plan);

  double cost_of(const Stage& stage) const;

 private:
  Expr lane_variable(const Stage& stage) const;
  /// How many consecutive elements an access covers along a variable.
  int64_t contiguous_run(BufferId buffer, const Coordinates& coordinates,
                         const Expr& variable) const;
  double access_cost(BufferId buffer, const Coordinates& coordinates, const Stage& stage,
                     const Expr& lanes, double share) const;
  double operand_cost(const Scalar& left, const Stage& stage) const;
  double region_cost(const Stage& stage) const;

  const std::vector<Buffer>& buffers_;
  std::vector<int> innermost_;
};

}  // namespace sessile::plan
