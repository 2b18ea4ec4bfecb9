#pragma once

#include <cstdint>

namespace sessile::gpu {

/// The first with asynchronous copies and bfloat16.
inline constexpr int kOldestArchitecture = 80;
inline constexpr int kWarpSize = 32;
/// The widest access of one thread, and the alignment of every buffer.
inline constexpr int kVectorBytes = 16;

/// All that schedules know about a GPU. The defaults describe an H100.
struct Target {
  /// The compute capability, as in "sm_90".
  int architecture = 90;
  int processors = 132;
  /// The most shared memory that one block may have.
  int64_t shared_bytes = 227 << 10;

  /// Whether it has `wgmma`, which no later architecture kept.
  bool has_group_products() const { return architecture == 90; }
};

/// An H100, an A100, or what the smaller chips of any other architecture offer.
constexpr Target typical_target(int architecture) {
  if (architecture == 90) return {};
  return architecture == 80 ? Target{80, 108, 163 << 10} : Target{architecture, 80, 99 << 10};
}

}  // namespace sessile::gpu
