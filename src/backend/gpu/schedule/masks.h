#pragma once

// Skipping what a mask hides. Small kernels find, for each tile of queries, the last key that has
// any weight and the first that the mask touches. They only evaluate the score, so any spelling of
// a mask will do, and a fixed one is examined once. The bounds become guards around the score.

#include "backend/gpu/schedule/attention.h"
#include "backend/gpu/schedule/recomputation.h"

namespace sessile::gpu {

plan::Condition where_skipping_pays(const FusedAttention& attention);

class MaskBounds {
 public:
  explicit MaskBounds(plan::Plan& plan) : plan_(plan) {}

  /// Where that pays, it bounds the kernel's keys, and gives the kernels that must run before it.
  std::vector<plan::Kernel> bound(plan::Kernel& kernel, const FusedAttention& attention);
  /// The same, on both sides, where the weights are zero whatever the products are.
  std::vector<plan::Kernel> bound(plan::Kernel& kernel, const Recomputation& recomputation);
  /// Layers share what was found of one mask, until a kernel like this one writes to it.
  void forget_what_changes(const plan::Kernel& kernel);
  void forget_all() { found_.clear(); }

 private:
  struct Found {
    plan::Scalar score;
    Shape sizes;
    /// For each tile of rows: one past the last key that counts, and the first that the mask
    /// touches or, in a recomputation, that counts.
    plan::BufferId end;
    plan::BufferId first;
  };

  const Found* find(const Found& wanted) const;
  Found examine(const FusedAttention& attention, const std::vector<Expr>& batches, const Expr& runs,
                std::vector<plan::Kernel>& kernels);
  Found examine(const Recomputation& recomputation, const plan::Scalar& counts, const Expr& runs,
                std::vector<plan::Kernel>& kernels);

  plan::Plan& plan_;
  std::vector<Found> found_;
};

/// Sets the attention's ends and scores, from such guards if it has them.
void read_bounds(FusedAttention& attention, const plan::Plan& plan);

}  // namespace sessile::gpu
