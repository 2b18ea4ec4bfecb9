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

  /// Adds one step.
  virtual void multiply(Value left, Value right) = 0;
  /// Adds one step whose left operand is the float32 sums of another multiplier, after each thread
  /// has changed the values of its runs. The two have the same rows. Tensor Cores take the sums
  /// from registers, and so need the same unit, with no warp that shares its rows.
  virtual void multiply_held(const std::vector<Run>& left, Value right) = 0;
  /// Does now whatever `multiply_held` would do to the runs first, and gives what it then takes.
  virtual std::vector<Run> held(std::vector<Run> runs) { return runs; }
  /// Waits until at most so many steps are unfinished. Only those of `Unit::group` ever are.
  virtual void await(int /*pending*/) {}
  /// Makes the next step start from zero. Only `Unit::group` can.
  virtual void restart() {}

  virtual std::vector<Run> sums() = 0;
  /// Takes the runs of `sums`, with new values.
  virtual void replace_sums(const std::vector<Run>& runs) = 0;
  /// How many neighbouring threads hold parts of one row.
  virtual int row_threads() const = 0;
};

/// The sums start at zero. A group's rows start at the left tile that it is given.
std::unique_ptr<Multiplier> make_multiplier(BlockBuilder& builder, const Tiling& tiling,
                                            const TileLayout& left, const TileLayout& right);

}  // namespace sessile::gpu
