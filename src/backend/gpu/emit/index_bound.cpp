#include "backend/gpu/emit/index_bound.h"

#include <algorithm>
#include <cstdlib>
#include <unordered_map>

#include "base/error.h"

namespace sessile::gpu {
namespace {

constexpr size_t kMostTerms = 96;

class Bounder {
 public:
  /// It leaves out the constant.
  Expr of_terms(const Expr& expression) {
    Expr sum = 0;
    for (const Term& term : expression.terms()) {
      Expr product = std::abs(term.coefficient);
      for (const Atom& factor : term.factors) product = product * of(factor);
      sum = sum + product;
    }
    return sum;
  }

 private:
  Expr of(const Expr& expression) { return of_terms(expression) + std::abs(expression.offset()); }

  Expr of(const Atom& atom) {
    const Expr whole = Expr::from_atom(atom);
    if (const auto found = known_.find(whole); found != known_.end()) return found->second;
    return known_[whole] = work_out(whole, *atom);
  }

  Expr work_out(const Expr& whole, const AtomNode& atom) {
    if (!whole.has_variables() && atom.kind != AtomKind::lookup) return maximum(whole, -whole);
    switch (atom.kind) {
      case AtomKind::quotient:
        return of(atom.left) / (atom.right.has_variables() ? 1 : maximum(atom.right, 1)) + 1;
      case AtomKind::minimum:
        // A clamp to the last element: below it, only a small constant can be negative.
        for (const auto& [limit, other] :
             {std::pair(atom.left, atom.right), std::pair(atom.right, atom.left)}) {
          if (!limit.has_variables() && other.interval().lower >= -1) return of(limit) + 1;
        }
        [[fallthrough]];
      case AtomKind::maximum:
        return of(atom.left) + of(atom.right);
      default:
        return of(atom.right);
    }
  }

  std::unordered_map<Expr, Expr, HashOfExpr> known_;
};

}  // namespace

std::optional<Expr> bound_of(const std::unordered_set<Expr, HashOfExpr>& expressions) try {
  Bounder bounder;
  // Unrolled code has many that differ only in their constants.
  std::unordered_set<Expr, HashOfExpr> distinct;
  int64_t constant = 0;
  for (const Expr& expression : expressions) {
    const Expr bound = bounder.of_terms(expression);
    constant =
        std::max(constant, std::abs(bound.offset()) / 2 + std::abs(expression.offset()) / 2 + 1);
    distinct.insert(bound - bound.offset());
  }
  // No atom is negative, so taking each term's largest gives a bound that is a plain sum.
  std::vector<Term> terms;
  for (const Expr& bound : distinct) {
    for (const Term& term : bound.terms()) {
      const auto alike = std::ranges::find_if(terms, [&](const Term& other) {
        return std::ranges::equal(term.factors, other.factors, same_atom);
      });
      if (alike == terms.end()) {
        terms.push_back({std::max<int64_t>(term.coefficient, 1), term.factors});
      } else {
        alike->coefficient = std::max(alike->coefficient, term.coefficient);
      }
    }
    if (terms.size() > kMostTerms) return std::nullopt;
  }
  return Expr::from_terms(std::move(terms)) + Expr(constant) * 2;
} catch (const Error&) {
  // A coefficient has overflowed, so the indices are not small anyway.
  return std::nullopt;
}

}  // namespace sessile::gpu
