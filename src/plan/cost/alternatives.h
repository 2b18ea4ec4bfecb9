#pragma once

#include "plan/cost/model.h"

namespace sessile::plan {

/// Takes the seconds of several ways to do the same work. Gives a condition for each of the few
/// that win by enough at some likely sizes, and nothing for the others. In any run exactly one
/// holds. Conditions compare some of the `quantities` with constants.
std::vector<std::optional<Condition>> choose_by_size(const std::vector<Figures>& seconds,
                                                     const std::vector<Expr>& quantities,
                                                     const CostModel& model);

/// Adds to the plan's steps those of several sequences of kernels that `choose_by_size` keeps.
void add_alternatives(std::vector<std::vector<Kernel>> sequences,
                      const std::vector<Expr>& quantities, Plan& plan, const CostModel& model);

/// Where the quantity is at least the threshold, and where it is less.
std::array<Condition, 2> split_at(const Expr& quantity, int64_t threshold);
Condition both(const Condition& first, const Condition& second);

}  // namespace sessile::plan
