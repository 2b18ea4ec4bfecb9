#pragma once

#include "backend/gpu/gpu_cases.h"

namespace sessile::testing {

/// Scans and scatters whose lines are long enough to be shared among threads.
std::vector<Case> long_line_cases();
/// Graphs that need only one launch on an NVIDIA GPU.
std::vector<Case> one_launch_cases();

}  // namespace sessile::testing
