#pragma once

#include <string>
#include <vector>

#include "runtime/host/device.h"

namespace sessile::runtime {

/// Loads object files for x86-64 or AArch64 as the code generator writes them, each with one
/// function. Raises `Error` at anything else. Whether this CPU can run them is not checked.
HostKernels link_objects(const std::vector<std::string>& objects);

}  // namespace sessile::runtime
