#pragma once

#include <cstdint>
#include <optional>

namespace sessile::runtime {

/// With a seed, this thread's unseeded draws follow from it, so that a run can be repeated.
void seed_draws(std::optional<uint64_t> seed);

int64_t next_unseeded_draw();

}  // namespace sessile::runtime
