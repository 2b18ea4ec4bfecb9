#pragma once

// The schedule of products of narrow floats on sm_90. A block stays on its processor and takes tile
// after tile, so that one group of warps fetches the next while the others store the last.

#include "backend/gpu/schedule/product.h"
#include "loop/kernel_builder.h"

namespace sessile::gpu {

/// Those that suit the product, with their seconds.
std::vector<std::pair<Tiling, double>> group_tilings(const Product& product,
                                                     const ProductSizes& sizes,
                                                     const plan::Plan& plan, const Target& target);

loop::Launch lower_group_product(const plan::Stage& stage, const Product& product,
                                 const Tiling& tiling, const plan::Plan& plan,
                                 const Target& target);

}  // namespace sessile::gpu
