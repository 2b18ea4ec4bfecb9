#pragma once

#include "backend/cpu/vectors.h"

namespace sessile::cpu {

/// With the reduction's last variable in the lanes: softmax, normalisations, dot products.
void emit_row_reduction(KernelBuilder& builder, const plan::Stage& stage, const CpuTarget& target);

/// With the stage's last variable in the lanes: depthwise convolution, pooling, column sums.
void emit_column_reduction(KernelBuilder& builder, const plan::Stage& stage,
                           const CpuTarget& target);

/// Scans and scatters.
void emit_sequential(KernelBuilder& builder, const plan::Stage& stage, const CpuTarget& target);

}  // namespace sessile::cpu
