#pragma once

#include <array>
#include <map>

#include "backend/gpu/multiplier.h"

namespace sessile::gpu {

/// Tiles of one operand in shared memory, which the steps take in turn.
struct Ring {
  TileLayout layout;
  Value start = kNoValue;
  int count = 1;
};

/// One tile of a product whose batch variables are bound. It uses all of the shared memory.
class TileEmitter {
 public:
  /// Computes the sums, which stay in registers. `left` is the left operand, if it is already here.
  TileEmitter(BlockBuilder& builder, const Product& product, const Tiling& tiling, const Expr& row,
              const Expr& column, const std::optional<Ring>& left = std::nullopt);

  void run_stores(plan::Stage stage);
  /// Lays out what the stage stores as the left operand of a product whose steps have this depth.
  Ring hand_on(plan::Stage stage, int depth);

 private:
  Ring take_ring(const TileLayout& layout, int count);
  Value tile(const Ring& ring, const Expr& step);
  void for_steps(const Expr& count, const std::function<void(const Expr&)>& body);
  void stage(const Expr& step, const std::function<void()>& meanwhile);
  void run_steps();
  /// Puts the stores in terms of one variable for the rows and one for the columns.
  std::pair<Expr, Expr> flatten_stores(plan::Stage& stage) const;

  BlockBuilder& builder_;
  const Product& product_;
  Tiling tiling_;
  Expr row_;
  Expr column_;
  Expr steps_;
  /// These two are by side, the left first.
  std::map<int, std::unique_ptr<Stager>> stagers_;
  std::array<Ring, 2> rings_;
  std::unique_ptr<Multiplier> multiplier_;
};

}  // namespace sessile::gpu
