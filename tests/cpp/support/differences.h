#pragma once

#include <string>
#include <vector>

#include "base/tensor.h"

namespace sessile::testing {

/// Empty if the tensors agree: exactly, or for floats within rounding errors.
std::string differences(const std::vector<Tensor>& expected, const std::vector<Tensor>& found);

}  // namespace sessile::testing
