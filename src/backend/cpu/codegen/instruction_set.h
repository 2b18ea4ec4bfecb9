#pragma once

#include "base/cpu_target.h"

namespace sessile::cpu {

/// Which operations a target has instructions for, of those that not all targets have.
struct InstructionSet {
  explicit InstructionSet(const CpuTarget& target)
      : vector_bytes(target.vector_bytes),
        is_arm(target.triple.starts_with("aarch64")),
        has_rounding(is_arm || target.features.find("+avx") != std::string::npos),
        has_float16_casts(is_arm || target.features.find("+f16c") != std::string::npos),
        has_scaling(target.features.find("+avx512f") != std::string::npos),
        has_cheap_masks(target.has_cheap_masks),
        features(target.features) {}

  /// Whether `shift_left` may take float32, to multiply by two to the power of a whole number.
  bool can_scale(int lanes) const { return has_scaling && lanes == 16; }

  int vector_bytes;
  bool is_arm;
  bool has_rounding;
  bool has_float16_casts;
  bool has_scaling;
  bool has_cheap_masks;
  std::string features;
};

}  // namespace sessile::cpu
