#pragma once

#include <string>

namespace sessile::gpu {

/// The PTX instructions of sm_90 with which some warps fetch tiles while others multiply them.
std::string group_header();

}  // namespace sessile::gpu
