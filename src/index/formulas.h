#pragma once

#include <map>
#include <tuple>
#include <unordered_map>

#include "index/expr.h"

namespace sessile {

/// Expressions of symbols that are evaluated together, and often. What they have in common, as the
/// sizes of a model's layers do, is then worked out once.
class Formulas {
 public:
  using Id = int;

  Id add(const Expr& expression);

  /// The values for one set of symbols. Only those that are asked for can overflow.
  class Values {
   public:
    Values(const Formulas& formulas, std::span<const int64_t> symbols)
        : formulas_(formulas), symbols_(symbols), known_(formulas.nodes_.size()) {}

    int64_t operator[](Id id) {
      std::optional<int64_t>& known = known_[id];
      if (!known) known = work_out(id);
      return *known;
    }

   private:
    int64_t work_out(Id id);

    const Formulas& formulas_;
    std::span<const int64_t> symbols_;
    std::vector<std::optional<int64_t>> known_;
  };

 private:
  struct Node {
    /// Null for a sum.
    Atom atom;
    int64_t offset = 0;
    /// An atom has one term, of its operands.
    std::vector<std::pair<int64_t, std::vector<Id>>> terms;
  };

  Id add(const Atom& atom);

  std::vector<Node> nodes_;
  std::unordered_map<Expr, Id, HashOfExpr> sums_;
  std::map<std::tuple<AtomKind, Id, Id>, Id> atoms_;
};

}  // namespace sessile
