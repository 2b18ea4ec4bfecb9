#pragma once

#include "backend/gpu/schedule/product.h"
#include "backend/gpu/target.h"
#include "plan/cost/hardware.h"

namespace sessile::gpu {

/// The rates are an H100's, from its data sheet, and the waits are rough.
inline plan::Hardware hardware_of(const Target& target) {
  return {.workers = target.processors,
          .lanes = 2 * kWarpSize,
          .registers = 64,
          .cycle_seconds = 1 / 1.7e9,
          .launch_seconds = 3e-6,
          .call_seconds = 3e-6,
          .most_terms_in_part = kDepthOfPart,
          .local_bytes = target.local_bytes(),
          .shared_bytes = 24 << 20,
          .cache_bytes_per_second = 50e9,
          .memory_bytes_per_second = 22e9,
          .resident_blocks = 4,
          .block_cycles = 2500,
          .step_cycles = 250,
          .staged_bytes_per_cycle = 48};
}

}  // namespace sessile::gpu
