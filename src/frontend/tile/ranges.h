#pragma once

// The indices of one statement of Tensor Comprehensions, and the ranges that they run through.

#include <map>
#include <optional>
#include <vector>

#include "frontend/tile/scope.h"

namespace sessile::tile {

class Ranges {
 public:
  struct Index {
    Token name;
    /// Inclusive.
    std::optional<Interval> range;
  };

  /// Infers the ranges. The statement's bindings have been substituted.
  Ranges(const Statement& statement, const Scope& scope, const Origins& origins);

  /// Those of the left side, then those that are reduced.
  const std::vector<Index>& indices() const { return indices_; }
  Shape shape() const;
  bool is_access(const Expression& expression) const;
  /// The positions along an axis of the tensor with this name.
  Interval range_of(const Token& tensor, int axis) const;
  /// In terms of the axis variables of `shape`, unless it depends on elements or is not an integer.
  std::optional<Expr> as_index(const Expression& expression) const;

 private:
  struct Subscript {
    const Expression* expression;
    Interval allowed;
  };

  void collect(const Expression& expression, std::vector<Subscript>& subscripts);
  Index& note_index(const Token& name);
  int64_t bound_of(const Expression& expression) const;
  bool resolve_some(const std::vector<Subscript>& subscripts, size_t left_count);

  const Scope& scope_;
  const Origins& origins_;
  std::vector<Index> indices_;
};

}  // namespace sessile::tile
