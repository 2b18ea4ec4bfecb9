#pragma once

#include <memory>

#include "backend/gpu/staging.h"

namespace sessile::gpu {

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
  /// Calls the visitor on each run of sums that this thread holds, with its place in the tile.
  using Visitor = std::function<void(const Expr& row, const Expr& column, Value sums)>;
  virtual void visit_sums(const Visitor& visitor) = 0;
};

/// The sums start at zero.
std::unique_ptr<Multiplier> make_multiplier(BlockBuilder& builder, const Tiling& tiling,
                                            const TileLayout& left, const TileLayout& right);

}  // namespace sessile::gpu
