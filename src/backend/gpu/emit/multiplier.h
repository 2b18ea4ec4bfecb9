#pragma once

#include <memory>

#include "backend/gpu/schedule/staging.h"

namespace sessile::gpu {

/// Neighbouring elements of a row of a tile, which one thread holds.
struct Run {
  Expr row;
  Expr column;
  Value values = kNoValue;
};

/// Holds the sums of a tile in registers, and adds products of staged operands to them.
class Multiplier {
 public:
  virtual ~Multiplier() = default;

  /// Adds one step. The last `Tiling::lag` steps may still be reading their operands afterwards.
  virtual void multiply(Value left, Value right) = 0;
  /// Waits until no more than that many are.
  virtual void catch_up() {}
  /// Waits for all steps.
  virtual void finish() {}
  virtual std::vector<Run> sums() = 0;
};

/// One whose left operand can be the float32 sums of another with the same rows, unit and order of
/// its left layout, after each thread has changed the values of its runs.
class RowMultiplier : public Multiplier {
 public:
  /// Adds one step, whose depth is the other's columns. Tensor Cores take them from registers.
  virtual void multiply_held(const std::vector<Run>& left, Value right) = 0;
  /// Takes the runs of `sums`, with new values.
  virtual void replace_sums(const std::vector<Run>& runs) = 0;
  /// How many neighbouring threads hold parts of one row.
  virtual int row_threads() const = 0;
};

/// The sums start at zero.
std::unique_ptr<Multiplier> make_multiplier(BlockBuilder& builder, const Tiling& tiling,
                                            const TileLayout& left, const TileLayout& right);
/// No warp may share its rows with another, and the unit is not `Unit::group`.
std::unique_ptr<RowMultiplier> make_row_multiplier(BlockBuilder& builder, const Tiling& tiling,
                                                   const TileLayout& left, const TileLayout& right);

}  // namespace sessile::gpu
