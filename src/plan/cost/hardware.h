#pragma once

#include <cstdint>

namespace sessile::plan {

/// All that the cost model knows of a target. The figures are nominal, never measured, so that a
/// model gets the same plan, and the same bits, every time.
struct Hardware {
  /// Cores, or a GPU's processors.
  int workers = 1;
  /// A worker starts two instructions a cycle, each on so many float32 values.
  int lanes = 8;
  int registers = 16;
  double cycle_seconds = 1 / 3e9;
  /// To start all workers on a kernel, and wait for them.
  double launch_seconds = 1.5e-6;
  /// The same for a kernel of one task.
  double call_seconds = 1e-7;

  /// A worker's first cache.
  int64_t nearest_bytes = 32 << 10;
  /// If not zero, the most terms in a part of a long sum, for accuracy.
  int64_t most_terms_in_part = 0;
  /// What a task may keep near its worker: local buffers and reused operands.
  int64_t local_bytes = 256 << 10;
  /// What stays in the cache that workers share.
  int64_t shared_bytes = 12 << 20;
  /// Of one worker, from that cache and from memory.
  double cache_bytes_per_second = 32e9;
  double memory_bytes_per_second = 14e9;

  // Where threads share the work of a tile, as on a GPU, blocks that are resident together hide
  // each other's waits.
  int resident_blocks = 1;
  /// To start and end a block, and the least for one step along the depth.
  double block_cycles = 0;
  double step_cycles = 0;
  /// What one worker can stage from the shared cache.
  double staged_bytes_per_cycle = 32;
};

}  // namespace sessile::plan
