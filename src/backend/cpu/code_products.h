#pragma once

#include "backend/cpu/product.h"

namespace sessile::cpu {

/// A product of rounded activations and encoded weights, which has been cut to one task. It sums
/// each block in integers, and the blocks in floats.
void emit_code_product(KernelBuilder& builder, plan::Stage stage, const Product& product,
                       const CpuTarget& target);

}  // namespace sessile::cpu
