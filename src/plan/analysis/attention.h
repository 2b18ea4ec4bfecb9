#pragma once

#include <span>

#include "plan/ir/plan.h"

namespace sessile::plan {

/// The exponential of anything lower is zero in float32.
inline constexpr double kUnderflow = -104;

/// Stages of a kernel that take the softmax of each row of scores only to contract it. They can
/// work through the keys block by block, rescaling their sums whenever a block raises the maximum.
struct Attention {
  /// The stages in order. Each but the last hands its first store on, in a local buffer.
  enum Role : uint8_t { kScores, kMaximum, kExponentials, kSum, kWeights, kContraction, kRoles };

  std::vector<Stage> stages;
  /// The two factors of the contraction.
  Scalar weights;
  Scalar values;
  /// How a weight comes from an exponential and from what the sum's stage stores.
  Operation scaling = Operation::multiply;
  /// Whether the weights of a row add up to one, whatever its scores.
  bool normalises = false;
  bool zeroes_nan = false;

  /// These two take a row's largest score, and sums over exponentials of the scores less that. They
  /// give the results of the reductions as the stages have them.
  Scalar stated_sum(const Scalar& maximum, const Scalar& sum) const;
  Scalar stated_totals(const Scalar& maximum, const Scalar& sum, const Scalar& totals) const;
  /// What the stages subtract from the scores of a row.
  Scalar base(const Scalar& maximum) const;
};

/// Answers if the stages start with one, before or after the plan is flattened.
std::optional<Attention> as_attention(std::span<const Stage> stages, const Plan& plan);

bool uses_reduced(const Scalar& root);
/// Whether a score never falls as the reduction's result rises.
bool rises_with_reduced(const Scalar& score, int depth = 0);
/// What a score adds to the reduction's result, or selects it by.
std::vector<Scalar> masks_of(const Scalar& score);

/// The maximum, or zero while every score has been masked: subtracting that would give NaN.
Scalar safe_base(const Scalar& maximum);
Scalar exponential_of_difference(const Scalar& left, const Scalar& right);

}  // namespace sessile::plan
