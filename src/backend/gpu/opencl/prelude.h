#pragma once

#include <string_view>

namespace sessile::gpu {

/// The OpenCL C that must come before any kernel of `print_opencl`.
std::string_view opencl_prelude();

}  // namespace sessile::gpu
