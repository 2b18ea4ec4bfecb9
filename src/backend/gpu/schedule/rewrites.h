#pragma once

// What `prepare` does to a kernel of one stage.

#include <vector>

#include "backend/gpu/target.h"
#include "plan/ir/plan.h"

namespace sessile::gpu {

/// Makes the stage read its weights in the order of its schedule, from prepared copies if need be.
void pack_weights(plan::Stage& stage, plan::Plan& plan);

/// The stage, or one that reduces parts of its terms and those that join the parts.
std::vector<plan::Stage> split_reduction(plan::Stage stage, plan::Plan& plan, const Target& target,
                                         int64_t usual_rows);

/// Shapes a product with encoded weights for its schedule. One row takes a word of codes at a time,
/// and rows of narrow floats take the weights rounded to their own type.
void adapt_encoded(plan::Stage& stage, bool has_one_row, const plan::Plan& plan);

}  // namespace sessile::gpu
