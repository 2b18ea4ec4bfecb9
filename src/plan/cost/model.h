#pragma once

// The one cost model. Passes, back ends and reports all ask it, and all its answers are seconds.

#include "plan/cost/load.h"
#include "plan/cost/sizes.h"

namespace sessile::plan {

/// A product in which a block of threads computes each tile, from operands that it stages.
struct BlockProduct {
  double batches = 1;
  double rows = 1;
  double columns = 1;
  double depth = 1;
  int element_bytes = 4;
  int tile_rows = 1;
  int tile_columns = 1;
  int tile_depth = 1;
  /// Multiply-adds of one worker in a cycle: with several blocks, and with one alone.
  double rate = 1;
  double lone_rate = 1;
  /// How many blocks the memory of a worker holds.
  int64_t fitting = 1;
};

class CostModel {
 public:
  /// `weight_bytes` are those of the whole model, which decide whether they stay in cache.
  CostModel(const Hardware& hardware, Sizes sizes, int64_t weight_bytes);
  /// For the sizes at which the plan is likely to run.
  CostModel(const Hardware& hardware, const Plan& plan);

  const Hardware& hardware() const { return hardware_; }
  const Sizes& sizes() const { return sizes_; }

  Figures seconds(const Load& load) const;
  Figures seconds(std::span<const Kernel> kernels, const Plan& plan) const;
  double seconds(const BlockProduct& product) const;

  // The terms of that sum, for a pass that weighs kernels before it builds them. All but the last
  // are the time of one worker.

  Figures instructions(const Figures& count) const;
  Figures product(const RegisterTile& tile, const Figures& rows, const Figures& columns,
                  const Figures& depth) const;
  /// `footprint` bytes pass through the caches between two uses of the same element.
  Figures transfer(const Figures& bytes, const Figures& footprint) const;
  Figures weight_transfer(const Figures& bytes) const;
  /// Arithmetic and transfers that run at the same time, and hide most of each other.
  static Figures overlapped(const Figures& arithmetic, const Figures& transfers);
  /// A kernel with so much work, which divides into so many pieces.
  Figures launch(const Figures& work, const Figures& pieces) const;

 private:
  class Pricer;

  Hardware hardware_;
  Sizes sizes_;
  double weight_bytes_;
};

}  // namespace sessile::plan
