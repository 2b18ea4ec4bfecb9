#pragma once

#include "plan/analysis/encoded.h"

namespace sessile::plan {

/// Rounds the left operands of products to int8, once for all the products that read one.
class Rounder {
 public:
  explicit Rounder(Plan& plan) : plan_(plan) {}

  /// `operand` is in terms of `rows` and `term`. The result is in terms of `rows`, `block` and
  /// `within`, and is zero past the last term. Any kernels that it needs go to `steps`.
  Rounded round(const Scalar& operand, const std::vector<Expr>& rows, const Expr& term,
                const Expr& block, const Expr& within, const Stage& reader,
                std::vector<Step>& steps);
  /// These buffers have been overwritten.
  void forget(const std::set<BufferId>& buffers);

 private:
  struct Copy {
    Scalar contents;
    BufferId codes = -1;
    BufferId scales = -1;
  };

  Copy add_copy(const Scalar& value, const Coordinates& place, const Stage& reader,
                std::vector<Step>& steps);

  Plan& plan_;
  std::multimap<uint64_t, Copy> copies_;
};

}  // namespace sessile::plan
