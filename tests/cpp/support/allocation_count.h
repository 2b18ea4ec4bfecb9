#pragma once

#include <cstdint>

namespace sessile::testing {

/// How often this thread has called `operator new`: a measure of work that no load disturbs.
int64_t allocation_count();

}  // namespace sessile::testing
