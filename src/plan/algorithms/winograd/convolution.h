#pragma once

#include <array>

#include "plan/analysis/contraction.h"
#include "plan/cost/model.h"

namespace sessile::plan::winograd {

/// An output variable and a reduction variable of which the left operand sees only the sum.
struct Axis {
  Expr output;
  Expr tap;
  int taps = 0;

  Expr tiles(int size) const { return ceiling_divide(extent_of(output), size - taps + 1); }
};

struct Convolution {
  Contraction contraction;
  std::array<Axis, 2> axes;
  std::vector<Expr> images;
  Expr channel;
  Expr column;
  bool has_fixed_weights = true;
};

std::optional<Convolution> find_convolution(const Stage& stage, const Plan& plan);

/// One way to compute it. A strip is one row of tiles.
struct Form {
  enum class Steps : uint8_t {
    fused,     ///< Each strip goes through all steps in cache.
    separate,  ///< The product is a kernel of its own, which reads the weights once.
    /// Its tasks also transform the weights, which then take no more memory than direct ones.
    separate_from_taps,
  };

  /// Of a tile's side, or zero for the direct product.
  int size = 0;
  Steps steps = Steps::fused;
  Condition condition;
  /// How many times as fast as the direct product it should be, or zero if that varies.
  double gain = 0;
};

/// The forms that the cost model, or the stage's schedule, wants for some sizes.
std::vector<Form> choose_forms(const Convolution& convolution, const Kernel& kernel,
                               const Plan& plan, const CostModel& model);

/// The register tile whose panels all these forms read their weights in.
RegisterTile tile_for(const Convolution& convolution, const Form& form, const Schedule& schedule,
                      const Hardware& hardware);

}  // namespace sessile::plan::winograd
