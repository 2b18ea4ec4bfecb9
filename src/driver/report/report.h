#pragma once

#include <string>

#include "driver/pipeline.h"

namespace sessile::driver {

/// JSON. Sizes are for the shapes of the latest run, or for typical ones before the first.
std::string make_report(const Compiled& compiled);

/// Runs once, and gives the seconds spent in each kernel of the report that follows.
std::vector<double> profile(const Compiled& compiled, const std::vector<Tensor>& inputs);

}  // namespace sessile::driver
