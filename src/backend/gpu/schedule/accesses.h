#pragma once

#include <vector>

#include "loop/kernel_builder.h"

namespace sessile::gpu {

/// A load or a store.
struct Access {
  plan::BufferId buffer = -1;
  ElementType type = ElementType::float32;
  Expr position;
};

std::vector<Access> accesses_of(const std::vector<plan::Scalar>& roots);
std::vector<Access> accesses_of(const plan::Stage& stage);

/// About how many distinct bytes the accesses reach that neighbouring values of `variable` find
/// side by side. Neighbouring threads should take the variable for which this is largest.
double adjacent_bytes(const std::vector<Access>& accesses, const Expr& variable);

/// Moves the variable with the most adjacent bytes to the end.
void put_adjacent_last(std::vector<Expr>& variables, const std::vector<Access>& accesses);

/// The most lanes that fill no more than one vector access along `variable`, and divide its extent.
int widest_lanes(const std::vector<Access>& accesses, const Expr& variable);

/// Rewrites the guards that hold for all of the lanes or for none, so that they name no lane.
plan::NodeRewrite with_uniform_guards(const Expr& lane);

/// Makes `variable`, which is one of the stage's, count groups of `count` values, and gives the
/// lanes of a group. The caller binds the lanes' variable to zero.
loop::Lanes split_lanes(plan::Stage& stage, Expr& variable, int count);

/// The loads that happen whatever the guards say.
std::vector<plan::Scalar> unguarded_loads(const std::vector<plan::Scalar>& roots);
bool has_lookups(const Expr& position);

inline Expr count_of(const std::vector<Expr>& variables) {
  return element_count(extents_of(variables));
}

/// The values of the variables, which are the digits of `position`.
Substitution digits_of(const std::vector<Expr>& variables, const Expr& position);

}  // namespace sessile::gpu
