#pragma once

#include "plan/ir/stage.h"

namespace sessile::plan {

/// Makes a reduction or a scan of floats accumulate in float64, if it is a long product. With
/// `running_sums`, also if it is a scan that adds.
void widen_accumulator(Stage& stage, bool running_sums);

}  // namespace sessile::plan
