#pragma once

#include "backend/gpu/emit/multiplier.h"

namespace sessile::gpu {

/// Runs a product's stores on the sums of a group. Each warp turns its own into wide vectors, a few
/// columns at a time, through a little shared memory, so that no warp waits for another.
class WarpStores {
 public:
  /// For one warp.
  static constexpr int kScratchBytes = 16 * 40 * 4;

  /// `groups` will run it.
  WarpStores(BlockBuilder& builder, plan::Stage stage, const Product& product, const Tiling& tiling,
             int groups);

  /// Sets the corner of the group's part, and starts the first loads of the stores.
  void begin(const Expr& group, const Expr& row, Expr column);
  void run(const std::vector<Run>& sums);

 private:
  using Known = BlockBuilder::Known;

  /// A piece has 16 rows of the warp's, and a round is one vector for each thread.
  int pieces() const { return parts_ * tiling_.columns / width_; }
  int rounds() const { return 16 * width_ / lanes_.count / kWarpSize; }
  /// Binds a round's variables, which repeat the last ones past the end, and says if it exists.
  Guard enter(int piece, const Expr& round);
  std::pair<Expr, Expr> place_of(const Expr& round) const;
  void load(const std::vector<plan::Scalar>& loads, Known& known);
  std::vector<Known> load_rows(int piece);

  BlockBuilder& builder_;
  plan::Stage stage_;
  Tiling tiling_;
  int parts_;
  /// The sums are rounded first if nothing needs them whole.
  ElementType type_;
  int width_ = 0;
  Expr row_;
  Expr column_;
  Expr columns_;
  loop::Lanes lanes_;
  /// The loads that are issued early: those that all rows share, and some of the others.
  std::vector<plan::Scalar> column_loads_;
  std::vector<plan::Scalar> row_loads_;
  Value scratch_;
  Value own_scratch_ = kNoValue;
  Expr first_row_;
  Expr first_column_;
  std::vector<Known> next_;
};

}  // namespace sessile::gpu
