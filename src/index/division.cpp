// Floor division and remainder. Reshapes create both, and these rules remove them again wherever
// the ranges of the variables allow.

#include <algorithm>
#include <numeric>

#include "index/atom.h"

namespace sessile {
namespace {

using detail::floor_divide;
using detail::floor_modulo;

/// `scale * varying`, where only `varying` has variables.
struct Group {
  Expr scale;
  Expr varying;
};

std::vector<Group> group_by_variables(const Expr& expression) {
  std::vector<Group> groups;
  const auto add = [&](const Expr& scale, const Expr& varying) {
    const auto found = std::ranges::find(groups, varying, &Group::varying);
    if (found == groups.end()) {
      groups.push_back({scale, varying});
    } else {
      found->scale = found->scale + scale;
    }
  };
  for (const Term& term : expression.terms()) {
    Term fixed{term.coefficient, {}};
    Term varying{1, {}};
    for (const Atom& factor : term.factors) {
      (detail::varies(*factor) ? varying : fixed).factors.push_back(factor);
    }
    add(fixed.factors.empty() ? Expr(term.coefficient) : detail::term_as_expr(fixed),
        varying.factors.empty() ? Expr(1) : detail::term_as_expr(varying));
  }
  if (expression.offset() != 0) add(expression.offset(), 1);
  return groups;
}

/// dividend == quotient * divisor + rest
struct Division {
  Expr quotient;
  Expr rest;
};

Division take_multiples(const Expr& dividend, const Expr& divisor) {
  if (const auto constant = divisor.constant()) {
    std::vector<Term> multiples;
    std::vector<Term> rest;
    for (const Term& term : dividend.terms()) {
      if (term.coefficient % *constant == 0) {
        multiples.push_back({term.coefficient / *constant, term.factors});
      } else {
        rest.push_back(term);
      }
    }
    return {Expr::from_terms(std::move(multiples), floor_divide(dividend.offset(), *constant)),
            Expr::from_terms(std::move(rest), floor_modulo(dividend.offset(), *constant))};
  }
  Division division;
  const auto take = [&](const Expr& scale, const Expr& varying) {
    const auto quotient = exact_quotient(scale, divisor);
    if (quotient) division.quotient = division.quotient + *quotient * varying;
    return quotient.has_value();
  };
  for (const auto& [scale, varying] : group_by_variables(dividend)) {
    if (take(scale, varying)) continue;
    for (const Term& term : scale.terms()) {
      const Expr part = detail::term_as_expr(term);
      if (!take(part, varying)) division.rest = division.rest + part * varying;
    }
    division.rest = division.rest + scale.offset() * varying;
  }
  return division;
}

bool is_below(const Expr& value, const Expr& limit) {
  return is_nonnegative(value) && is_nonnegative(limit - 1 - value);
}

/// The quotient, if it is the same for all values.
std::optional<int64_t> fixed_quotient(const Expr& dividend, const Expr& divisor) {
  if (dividend == 0) return 0;
  if (dividend == -1) return -1;
  if (const auto constant = divisor.constant()) {
    const auto [lower, upper] = dividend.interval();
    if (lower == -Interval::kUnbounded || upper == Interval::kUnbounded) return std::nullopt;
    const int64_t quotient = floor_divide(lower, *constant);
    if (quotient == floor_divide(upper, *constant)) return quotient;
    return std::nullopt;
  }
  if (is_below(dividend, divisor)) return 0;
  return std::nullopt;
}

/// dividend == base * high + low with low in [0, base), and divisor == base * cofactor
struct Digits {
  Expr base;
  Expr cofactor;
  Expr high;
  Expr low;
};

std::optional<Digits> split_low_digit(const Expr& dividend, const Expr& divisor) {
  std::vector<Expr> bases;
  if (const auto constant = divisor.constant()) {
    for (const Term& term : dividend.terms())
      bases.emplace_back(std::gcd(term.coefficient, *constant));
  } else {
    for (const Group& group : group_by_variables(dividend)) bases.push_back(group.scale);
  }
  for (const Expr& base : bases) {
    if (base == 1 || base == divisor || !is_nonnegative(base)) continue;
    const auto cofactor = exact_quotient(divisor, base);
    if (!cofactor) continue;
    const auto [high, low] = take_multiples(dividend, base);
    if (fixed_quotient(low, base) == 0) return Digits{base, *cofactor, high, low};
  }
  return std::nullopt;
}

/// Removes remainders that are taken again: (x % 12 + y) % 4 is (x + y) % 4.
std::optional<Expr> without_inner_remainder(const Expr& dividend, const Expr& divisor) {
  for (const Term& term : dividend.terms()) {
    const AtomNode& atom = *term.factors[0];
    if (term.factors.size() == 1 && atom.kind == AtomKind::modulo &&
        exact_quotient(atom.right * term.coefficient, divisor)) {
      return dividend - detail::term_as_expr(term) + atom.left * term.coefficient;
    }
  }
  return std::nullopt;
}

Interval quotient_interval(Interval dividend, Interval divisor) {
  const int64_t smallest = std::max<int64_t>(divisor.lower, 1);
  const int64_t largest = std::max(divisor.upper, smallest);
  const auto divide = [](int64_t bound, int64_t by) {
    return std::abs(bound) == Interval::kUnbounded ? bound : floor_divide(bound, by);
  };
  Interval result = {divide(dividend.lower, dividend.lower < 0 ? smallest : largest),
                     divide(dividend.upper, dividend.upper < 0 ? largest : smallest)};
  if (divisor.lower < 1)
    result = {std::min<int64_t>(result.lower, 0), std::max<int64_t>(result.upper, 0)};
  return result;
}

Expr divide_rest(const Expr& rest, const Expr& divisor) {
  if (const auto quotient = fixed_quotient(rest, divisor)) return *quotient;
  if (const auto digits = split_low_digit(rest, divisor)) return digits->high / digits->cofactor;
  const Expr variable_part = rest - rest.offset();
  if (const AtomNode* inner = variable_part.atom()) {
    if (inner->kind == AtomKind::quotient) {
      return (inner->left + inner->right * rest.offset()) / (inner->right * divisor);
    }
    if (inner->kind == AtomKind::modulo && rest.offset() == 0) {
      if (const auto count = exact_quotient(inner->right, divisor)) {
        return (inner->left / divisor) % *count;
      }
    }
  }
  return detail::make_atom(AtomKind::quotient, 0, rest, divisor,
                           quotient_interval(rest.interval(), divisor.interval()));
}

bool is_trivial_divisor(const Expr& divisor) { return divisor.interval().upper <= 0; }

/// Whether every term of `part` is in `sum` as it is.
bool contains_terms(const Expr& sum, const Expr& part) {
  return !part.terms().empty() && std::ranges::all_of(part.terms(), [&](const Term& wanted) {
    return std::ranges::any_of(sum.terms(), [&](const Term& term) {
      return term.coefficient == wanted.coefficient &&
             std::ranges::equal(term.factors, wanted.factors, same_atom);
    });
  });
}

/// A sum in which digits are not joined.
Expr plain_sum(std::initializer_list<Expr> parts) {
  std::vector<Term> terms;
  int64_t offset = 0;
  for (const Expr& part : parts) {
    terms.insert(terms.end(), part.terms().begin(), part.terms().end());
    offset = detail::checked_add(offset, part.offset());
  }
  return Expr::from_terms(std::move(terms), offset);
}

/// Looks in `sum` for the digit above `scale * low`, where `low` is a remainder.
std::optional<Expr> join_with_next_digit(const Expr& sum, const Atom& low, const Expr& scale) {
  const Expr quotient = low->left / low->right;
  const auto joined = [&](const Expr& high, const Expr& whole) -> std::optional<Expr> {
    const Expr upper = scale * low->right * high;
    if (!contains_terms(sum, upper)) return std::nullopt;
    Expr result = plain_sum({sum, -upper, -scale * Expr::from_atom(low), scale * whole});
    // Insisting on progress is what ends the rewriting.
    if (result.complexity() >= sum.complexity()) return std::nullopt;
    return result;
  };
  if (auto result = joined(quotient, low->left)) return result;
  for (const Term& term : sum.terms()) {
    for (const Atom& high : term.factors) {
      if (high->kind != AtomKind::modulo || high == low) continue;
      if (!(high->left == quotient)) continue;
      if (auto result = joined(Expr::from_atom(high), low->left % (low->right * high->right))) {
        return result;
      }
    }
  }
  return std::nullopt;
}

/// Divides by the divisor's leading term, in an order that puts terms of higher degree first.
std::optional<Expr> leading_quotient(const Expr& dividend, const Expr& divisor) {
  const auto leading = [](const Expr& expression) -> const Term& {
    return *std::ranges::max_element(expression.terms(), {},
                                     [](const Term& term) { return term.factors.size(); });
  };
  if (dividend.constant()) return std::nullopt;
  Term quotient = leading(dividend);
  const Term& by = leading(divisor);
  if (quotient.coefficient % by.coefficient != 0) return std::nullopt;
  quotient.coefficient /= by.coefficient;
  for (const Atom& factor : by.factors) {
    const auto found = std::ranges::find_if(
        quotient.factors, [&](const Atom& other) { return same_atom(factor, other); });
    if (found == quotient.factors.end()) return std::nullopt;
    quotient.factors.erase(found);
  }
  return quotient.factors.empty() ? Expr(quotient.coefficient) : detail::term_as_expr(quotient);
}

}  // namespace

std::optional<Expr> detail::join_digits(const Expr& sum) {
  const auto is_digit = [](const Atom& atom) {
    return atom->kind == AtomKind::modulo || atom->kind == AtomKind::quotient;
  };
  const auto has_digit = [&](const Term& term) {
    return std::ranges::any_of(term.factors, is_digit);
  };
  if (std::ranges::count_if(sum.terms(), has_digit) < 2) return std::nullopt;
  for (const Term& term : sum.terms()) {
    for (size_t position = 0; position < term.factors.size(); ++position) {
      if (term.factors[position]->kind != AtomKind::modulo) continue;
      if (auto joined =
              join_with_next_digit(sum, term.factors[position], cofactor(term, position))) {
        return joined;
      }
    }
  }
  return std::nullopt;
}

std::optional<Expr> exact_quotient(const Expr& dividend, const Expr& divisor) {
  if (const auto constant = divisor.constant()) {
    if (*constant == 0) return std::nullopt;
    if (*constant < 0) return exact_quotient(-dividend, -divisor);
    const auto [quotient, rest] = take_multiples(dividend, divisor);
    return rest == 0 ? std::optional(quotient) : std::nullopt;
  }
  constexpr int kMostTerms = 64;
  Expr quotient;
  Expr rest = dividend;
  for (int step = 0; step < kMostTerms; ++step) {
    if (rest == 0) return quotient;
    const auto part = leading_quotient(rest, divisor);
    if (!part) break;
    quotient = plain_sum({quotient, *part});
    rest = plain_sum({rest, -*part * divisor});
  }
  return std::nullopt;
}

Expr operator/(const Expr& left, const Expr& right) {
  if (right == 1) return left;
  if (is_trivial_divisor(right)) return 0;
  const auto [quotient, rest] = take_multiples(left, right);
  return quotient + divide_rest(rest, right);
}

Expr operator%(const Expr& left, const Expr& right) {
  if (right == 1 || is_trivial_divisor(right)) return 0;
  const Expr rest = take_multiples(left, right).rest;
  if (const auto quotient = fixed_quotient(rest, right)) return rest - right * *quotient;
  if (const auto digits = split_low_digit(rest, right)) {
    return digits->base * (digits->high % digits->cofactor) + digits->low;
  }
  if (const auto simpler = without_inner_remainder(rest, right)) return *simpler % right;
  const int64_t upper = right.interval().upper;
  return detail::make_atom(AtomKind::modulo, 0, rest, right,
                           {0, upper == Interval::kUnbounded ? upper : upper - 1});
}

Expr ceiling_divide(const Expr& left, const Expr& right) { return (left + right - 1) / right; }

}  // namespace sessile
