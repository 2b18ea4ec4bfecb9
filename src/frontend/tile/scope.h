#pragma once

#include <map>
#include <string_view>
#include <vector>

#include "frontend/tile/arithmetic.h"

namespace sessile::tile {

/// The names of a function that is being lowered.
class Scope {
 public:
  Scope(ops::Builder& builder, bool may_assume_finite)
      : builder_(builder), may_assume_finite_(may_assume_finite) {}

  ops::Builder& builder() const { return builder_; }
  bool has(std::string_view name) const { return names_.contains(name); }

  const Operand& find(const Token& name) const {
    if (!has(name.text)) fail_at(name, "\"{}\" is not defined", name.text);
    return names_.at(name.text);
  }

  void define(const Token& name, Operand operand) {
    if (has(name.text)) fail_at(name, "\"{}\" is already defined", name.text);
    update(name, std::move(operand));
  }

  void update(const Token& name, Operand operand) { names_[name.text] = std::move(operand); }

  /// Where to note the tensors that are multiplied by padding, or null if that is not allowed.
  std::vector<Value>* assumed_finite() { return may_assume_finite_ ? &assumed_finite_ : nullptr; }

 private:
  ops::Builder& builder_;
  bool may_assume_finite_;
  std::map<std::string_view, Operand> names_;
  std::vector<Value> assumed_finite_;
};

/// A Tile expression without indices.
Operand evaluate_elementwise(const Expression& expression, const Scope& scope);
/// The same, where it must be a whole number that follows from sizes.
int64_t evaluate_size(const Expression& expression, const Scope& scope);
/// A Tile statement with an aggregation.
Value evaluate_contraction(const Statement& statement, Scope& scope);

/// For each tensor that a comprehension defined, the first position along each axis.
using Origins = std::map<std::string_view, std::vector<int64_t>>;
/// Defines or updates the statement's tensor.
void evaluate_comprehension(const Statement& statement, Scope& scope, Origins& origins);

}  // namespace sessile::tile
