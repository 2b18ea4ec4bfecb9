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
  /// Writes the sums to a row-major tile in shared memory.
  virtual void store(Value sums, int pitch) = 0;
};

/// The sums start at zero.
std::unique_ptr<Multiplier> make_multiplier(BlockBuilder& builder, const Tiling& tiling,
                                            const TileLayout& left, const TileLayout& right);

}  // namespace sessile::gpu
