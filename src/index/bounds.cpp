// Proofs of inequalities, and the minimum and maximum that they simplify.

#include <algorithm>

#include "base/error.h"
#include "index/atom.h"

namespace sessile {
namespace {

/// expression == scale * atom + rest
struct Linear {
  Expr scale;
  Expr rest;
};

Linear separate(const Expr& expression, const Atom& atom) {
  Linear linear;
  std::vector<Term> rest;
  for (const Term& term : expression.terms()) {
    const auto found = std::ranges::find_if(
        term.factors, [&](const Atom& factor) { return same_atom(factor, atom); });
    if (found == term.factors.end()) {
      rest.push_back(term);
    } else {
      linear.scale = linear.scale + detail::cofactor(term, found - term.factors.begin());
    }
  }
  linear.rest = Expr::from_terms(std::move(rest), expression.offset());
  return linear;
}

/// Atoms with variables go first, as their bounds may cancel the others. Among variables the newest
/// goes first, as its extent may depend on older ones.
const Atom* next_to_eliminate(const Expr& expression) {
  const Atom* best = nullptr;
  const auto rank = [](const Atom& atom) {
    return std::tuple(detail::varies(*atom), atom->kind, atom->number);
  };
  for (const Term& term : expression.terms()) {
    for (const Atom& factor : term.factors) {
      if (factor->kind == AtomKind::symbol) continue;
      if (best == nullptr || rank(factor) > rank(*best)) best = &factor;
    }
  }
  return best;
}

/// Replaces one atom after another by whichever of its bounds makes the expression least.
class Prover {
 public:
  bool nonnegative(const Expr& expression) {
    const auto [lower, upper] = expression.interval();
    if (lower >= 0) return true;
    if (upper < 0 || --steps_ < 0) return false;
    const Atom* atom = next_to_eliminate(expression);
    if (atom == nullptr) return false;
    const Linear linear = separate(expression, *atom);
    if (nonnegative(linear.scale)) return with_lower_bound(**atom, linear);
    return nonnegative(-linear.scale) && with_upper_bound(**atom, linear);
  }

 private:
  bool holds_at(const Linear& linear, const Expr& bound) {
    return nonnegative(linear.scale * bound + linear.rest);
  }

  bool holds_at_limit(const Linear& linear, int64_t bound) {
    constexpr int64_t kSafe = int64_t{1} << 31;
    return std::abs(bound) < kSafe && holds_at(linear, bound);
  }

  bool with_lower_bound(const AtomNode& atom, const Linear& linear) {
    switch (atom.kind) {
      case AtomKind::minimum:
        return holds_at(linear, atom.left) && holds_at(linear, atom.right);
      case AtomKind::maximum:
        return holds_at(linear, atom.left) || holds_at(linear, atom.right);
      case AtomKind::quotient:
        return holds_at_limit(linear, atom.interval.lower) ||
               holds_at_fraction(linear, atom.left - atom.right + 1, atom.right);
      default:
        return holds_at(linear, 0);
    }
  }

  bool with_upper_bound(const AtomNode& atom, const Linear& linear) {
    switch (atom.kind) {
      case AtomKind::minimum:
        return holds_at(linear, atom.left) || holds_at(linear, atom.right);
      case AtomKind::maximum:
        return holds_at(linear, atom.left) && holds_at(linear, atom.right);
      case AtomKind::quotient:
        return holds_at_limit(linear, atom.interval.upper) ||
               holds_at_fraction(linear, atom.left, atom.right);
      default:
        return holds_at(linear, atom.right - 1);
    }
  }

  /// The expression is an integer, so being above minus one is enough.
  bool holds_at_fraction(const Linear& linear, const Expr& numerator, const Expr& denominator) {
    constexpr int64_t kSafe = int64_t{1} << 24;
    const auto is_small = [](const Expr& factor) {
      return std::abs(factor.offset()) < kSafe &&
             std::ranges::all_of(
                 factor.terms(),
                 [](const Term& term) { return std::abs(term.coefficient) < kSafe; });
    };
    return is_small(denominator) && is_small(linear.scale) &&
           nonnegative(linear.scale * numerator + (linear.rest + 1) * denominator - 1);
  }

  int steps_ = 48;
};

Expr extremum(AtomKind kind, const Expr& left, const Expr& right) {
  const bool is_minimum = kind == AtomKind::minimum;
  const Interval first = left.interval();
  const Interval second = right.interval();
  // Far-apart intervals are told apart without subtracting, which could overflow.
  if (first.upper < second.lower) return is_minimum ? left : right;
  if (second.upper < first.lower) return is_minimum ? right : left;
  const auto is_huge = [](const Expr& operand) {
    return operand.offset() >= Interval::kUnbounded || operand.offset() <= -Interval::kUnbounded;
  };
  if (!is_huge(left) && !is_huge(right)) {
    if (is_nonnegative(right - left)) return is_minimum ? left : right;
    if (is_nonnegative(left - right)) return is_minimum ? right : left;
  }
  const auto pick = [&](int64_t a, int64_t b) {
    return is_minimum ? std::min(a, b) : std::max(a, b);
  };
  const bool swapped = detail::order_of(right, left) < 0;
  return detail::make_atom(kind, 0, swapped ? right : left, swapped ? left : right,
                           {pick(first.lower, second.lower), pick(first.upper, second.upper)});
}

}  // namespace

bool is_nonnegative(const Expr& expression) {
  try {
    return Prover().nonnegative(expression);
  } catch (const Error&) {
    return false;  // A step of the proof overflowed, which says nothing about the expression.
  }
}

Expr minimum(const Expr& left, const Expr& right) {
  return extremum(AtomKind::minimum, left, right);
}
Expr maximum(const Expr& left, const Expr& right) {
  return extremum(AtomKind::maximum, left, right);
}

}  // namespace sessile
