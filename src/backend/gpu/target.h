#pragma once

#include <algorithm>
#include <cstdint>

namespace sessile::gpu {

/// The first with asynchronous copies and bfloat16.
inline constexpr int kOldestArchitecture = 80;
inline constexpr int kWarpSize = 32;
/// Four warps issue a `wgmma` together.
inline constexpr int kGroupThreads = 4 * kWarpSize;
/// A device must allow blocks of this many threads, which tiles without Tensor Cores have.
inline constexpr int kFewestThreads = 128;
/// Indices of open sizes have 32 bits in runs where none is above this. The rest of the range is
/// for the values that a last, partial tile computes and does not use.
inline constexpr int64_t kLargestNarrowIndex = (int64_t{1} << 30) + (1 << 29);
/// The widest access of one thread, and the alignment of every buffer.
inline constexpr int kVectorBytes = 16;

/// All that schedules know about a GPU. The defaults describe an H100.
struct Target {
  /// The compute capability, as in "sm_90". Zero means an OpenCL device, where threads meet only at
  /// barriers and `kWarpSize` is a mere hint.
  int architecture = 90;
  int processors = 132;
  /// The most shared memory that one block may have.
  int64_t shared_bytes = 227 << 10;
  /// Of one block: a power of two, and at least `kFewestThreads`.
  int most_threads = 1024;
  bool has_float64 = true;
  /// Whether the user lets Tensor Cores round the operands of float32 products to TF32.
  bool allows_tf32 = false;
  /// Tests lower it, to reach the kernels with wide indices.
  int64_t largest_narrow_index = kLargestNarrowIndex;

  bool has_shuffles() const { return architecture != 0; }
  bool has_asynchronous_copies() const { return architecture != 0; }
  bool has_tensor_cores() const { return architecture != 0; }

  /// Whether a kernel's blocks can start while the previous kernel ends.
  bool overlaps_kernels() const { return architecture >= 90; }
  /// Whether it has `wgmma`, which no later architecture kept.
  bool has_group_products() const { return architecture == 90; }
  /// The shared memory that the local buffers of one block may take. Reductions need the rest.
  int64_t local_bytes() const { return std::min<int64_t>(64 << 10, shared_bytes / 4 * 3); }
};

/// An H100, an A100, or what the smaller chips of any other architecture offer.
constexpr Target typical_target(int architecture) {
  if (architecture == 90) return {};
  return architecture == 80 ? Target{80, 108, 163 << 10} : Target{architecture, 80, 99 << 10};
}

/// What nearly every OpenCL device offers.
inline constexpr Target kOpenclTarget{0, 32, 32 << 10, 256};

}  // namespace sessile::gpu
