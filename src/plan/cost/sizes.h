#pragma once

#include <span>
#include <unordered_map>

#include "plan/cost/figures.h"
#include "plan/ir/plan.h"

namespace sessile::plan {

/// Samples of the values of a plan's symbols. They guide choices, and never decide what is legal.
class Sizes {
 public:
  /// By number. A symbol that a sample lacks has its typical size.
  using Sample = std::map<int, int64_t>;

  explicit Sizes(std::vector<Sample> samples) : samples_(std::move(samples)) {}

  /// From one token or a thumbnail up to what fills memory, and always the same for one plan. A
  /// plan of fixed shapes has one sample.
  static Sizes likely_for(const Plan& plan);

  size_t count() const { return samples_.size(); }
  Figures of(const Expr& size) const;
  Figures product_of(std::span<const Expr> sizes) const;

 private:
  std::vector<Sample> samples_;
  mutable std::unordered_map<Expr, Figures, HashOfExpr> known_;
};

}  // namespace sessile::plan
