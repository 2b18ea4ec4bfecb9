#pragma once

#include <span>

#include "plan/stage.h"

namespace sessile::plan {

/// The value of the first case whose guard holds. The last case's guard is taken to hold.
Scalar first_match(std::span<const std::pair<Guard, Scalar>> cases);

/// The part of a stage in which one of its variables lies in [begin, end).
Stage restricted(const Stage& stage, const Expr& variable, const Expr& begin, const Expr& end);

/// Cuts a stage wherever a guard switches from one tensor to another along a variable, so that each
/// part of a concatenation is a plain copy, which can then be fused into its producer.
std::vector<Stage> split_into_regions(Stage stage);

}  // namespace sessile::plan
