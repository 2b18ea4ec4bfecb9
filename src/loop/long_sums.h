#pragma once

#include "loop/kernel_builder.h"

// The error of a plain sum of floats grows with its length. A long one is therefore taken in short
// blocks, whose sums are added with Kahan's compensation.
namespace sessile::loop {

/// Whether it adds floats, and may add more than so many.
bool is_long_sum(const plan::Reduction& reduction, int64_t most_terms);

struct Compensated {
  Value sum = kNoValue;
  /// What has been rounded off the sum.
  Value residual = kNoValue;
};
Compensated add_compensated(Builder& builder, Compensated total, Value term);

/// A compensated sum in variables.
class Total {
 public:
  Total(Builder& builder, ElementType type, int lanes);

  void add(Value term);
  Value sum() const { return builder_.read(variables_.sum); }
  /// The sum with one last term.
  Value plus(Value term) const;

 private:
  Builder& builder_;
  Compensated variables_;
};

/// Counts the steps of some loops, and calls `pause` between blocks of at most `most` of them.
class Blocks {
 public:
  Blocks(KernelBuilder& builder, int64_t most, std::function<void()> pause);

  /// Call it before so many steps.
  void count(Value steps);
  /// As the builder's own, for a body of `weight` steps.
  void loop(const Expr& trips, int64_t weight, const std::function<void(Value)>& body);
  void loops(std::span<const Expr> variables, int64_t weight, const std::function<void()>& body);

 private:
  KernelBuilder& builder_;
  int64_t most_;
  std::function<void()> pause_;
  Value steps_;
};

}  // namespace sessile::loop
