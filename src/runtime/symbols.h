#pragma once

#include <limits>
#include <span>
#include <string_view>
#include <vector>

#include "runtime/program.h"

namespace sessile::runtime {

/// The values that a run has given to symbols so far.
class Symbols {
 public:
  static constexpr int64_t kUnknown = std::numeric_limits<int64_t>::min();

  explicit Symbols(int count) : values_(count, kUnknown) {}

  const std::vector<int64_t>& values() const { return values_; }
  bool is_known(int number) const { return values_[number] != kUnknown; }
  bool can_evaluate(const Expr& expression) const;

  /// False if the value is outside the symbol's range, or the symbol has another.
  bool define(const AtomNode& symbol, int64_t value);
  /// Defines symbols by the tensors' shapes, and raises `Error` unless the tensors then fit the
  /// slots. `role` is what the message calls a slot.
  void match(const Program& program, std::span<const SlotId> slots, std::span<const Tensor> tensors,
             std::string_view role);
  /// Raises `Error` if the requirement is known not to hold.
  void check(const Requirement& requirement) const;

  /// Together, these forget what was defined in between.
  size_t mark() const { return trail_.size(); }
  void forget_since(size_t mark);

 private:
  /// Such as ", where batch is 2", for the symbols in the expression.
  std::string explain(const Expr& expression) const;

  std::vector<int64_t> values_;
  std::vector<int> trail_;
};

}  // namespace sessile::runtime
