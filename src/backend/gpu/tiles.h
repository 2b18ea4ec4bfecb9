#pragma once

// The schedule of contractions. A block stages tiles of both operands in shared memory, several
// steps ahead of multiplying them, and then runs the stage's stores on its tile of sums.

#include "backend/gpu/product.h"
#include "loop/kernel_builder.h"

namespace sessile::gpu {

loop::Launch lower_product(const plan::Stage& stage, const Product& product, const Tiling& tiling,
                           const plan::Plan& plan);

}  // namespace sessile::gpu
