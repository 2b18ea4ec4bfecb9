#pragma once

#include "plan/cost/hardware.h"
#include "plan/ir/plan.h"

namespace sessile::plan {

/// The part of the cost model that prices a stage before layouts are chosen, by the data that it
/// moves: its bytes, weighted by how much of each cache line it uses, and what its guards cost.
class Traffic {
 public:
  /// Predicts the axis that each buffer will have innermost. The plan must outlive this.
  Traffic(const Plan& plan, const Hardware& hardware);

  /// The seconds of one worker, at typical sizes.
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
  Hardware hardware_;
  std::vector<int> innermost_;
};

}  // namespace sessile::plan
