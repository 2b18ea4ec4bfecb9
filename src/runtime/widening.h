#pragma once

#include <functional>

#include "runtime/device.h"

namespace sessile::runtime {

/// Runs the kernels of `narrow`, whose indices have 32 bits. A sequence with a call whose bound is
/// above the limit goes to the device that `make_wide` gives, when one is first needed. That has
/// the same memory. `bound_scalars` says for each kernel which scalar is its bound, or is -1.
std::shared_ptr<Device> with_widening(std::shared_ptr<Device> narrow,
                                      std::vector<int> bound_scalars, int64_t limit,
                                      std::function<std::shared_ptr<Device>()> make_wide);

}  // namespace sessile::runtime
