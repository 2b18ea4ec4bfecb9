#pragma once

#include <string>

#include "driver/pipeline.h"

namespace sessile::driver {

/// JSON. Sizes are for the shapes of the latest run, or for typical ones before the first.
std::string make_report(const Compiled& compiled);

}  // namespace sessile::driver
