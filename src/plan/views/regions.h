#pragma once

#include <span>

#include "plan/ir/stage.h"

namespace sessile::plan {

/// The value of the first case whose guard holds. The last case's guard is taken to hold.
Scalar first_match(std::span<const std::pair<Guard, Scalar>> cases);

/// The part of a stage in which one of its variables lies in [begin, end).
Stage restricted(const Stage& stage, const Expr& variable, const Expr& begin, const Expr& end);

/// The values `first + step * i` for `i` below `count`.
struct Progression {
  int64_t first = 0;
  int64_t step = 1;
  int64_t count = 0;
};

/// Divides the values of a variable so that, within each part, the guards in the scalar that test
/// that variable alone come out the same. Channels that were concatenated, shuffled and split any
/// number of times fall into a few such parts. It is empty if there is no such guard, or if the
/// parts would be too many.
std::vector<Progression> progressions_of(const Scalar& scalar, const Expr& variable);

/// Reorders a sum of products so that the terms which read one tensor are consecutive.
void sort_reduction(Stage& stage);

/// Cuts a copy wherever a guard switches from one tensor to another along a variable, so that each
/// part of a concatenation is a plain copy, which can then be fused into its producer.
std::vector<Stage> split_into_regions(Stage stage);

}  // namespace sessile::plan
