#pragma once

#include "backend/gpu/emit/multiplier.h"
#include "backend/gpu/emit/pipeline.h"

namespace sessile::gpu {

/// One tile of a product whose batch variables are bound.
class TileEmitter {
 public:
  TileEmitter(BlockBuilder& builder, const Product& product, const Tiling& tiling, Expr row,
              Expr column)
      : builder_(builder),
        product_(product),
        tiling_(tiling),
        row_(std::move(row)),
        column_(std::move(column)) {}

  /// The sums. `held` is the left operand if it is already here, which then passes through shared
  /// memory.
  std::vector<Run> multiply(const std::vector<Run>& held = {});
  /// The same where it stays in registers, and the right operand has been staged whole.
  std::vector<Run> multiply_held(const std::vector<Run>& held, const Ring& right);

  void run_stores(plan::Stage stage, const std::vector<Run>& runs);
  /// What the stage's one store would get, before its last rounding, and zeros past its columns.
  std::vector<Run> stored_values(plan::Stage stage, std::vector<Run> sums);

 private:
  Ring lay_out(const std::vector<Run>& held);

  BlockBuilder& builder_;
  const Product& product_;
  Tiling tiling_;
  Expr row_;
  Expr column_;
};

}  // namespace sessile::gpu
