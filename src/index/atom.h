#pragma once

#include <compare>

#include "index/expr.h"

// What the files of the algebra share. Nothing outside this folder includes it.
namespace sessile::detail {

/// An expression of one new atom, with no simplification.
Expr make_atom(AtomKind kind, int number, Expr left, Expr right, Interval interval,
               std::string name = {});

/// An order that depends on no address, and only on the order of variables' numbers, so that equal
/// kernels get equal code wherever their numbers start.
std::strong_ordering order_of(const Expr& left, const Expr& right);

bool varies(const AtomNode& atom);
Expr term_as_expr(const Term& term);
/// The term without its factor at `position`.
Expr cofactor(const Term& term, size_t position);

/// Joins digits that were split by division and remainder: 8 * (x / 8) + x % 8 is x.
std::optional<Expr> join_digits(const Expr& sum);

/// Rounds down, and gives zero for a divisor that is not positive.
constexpr int64_t floor_divide(int64_t dividend, int64_t divisor) {
  if (divisor <= 0) return 0;
  return (dividend / divisor) - (dividend % divisor < 0 ? 1 : 0);
}

constexpr int64_t floor_modulo(int64_t dividend, int64_t divisor) {
  return divisor <= 0 ? 0 : dividend - (floor_divide(dividend, divisor) * divisor);
}

/// The value of an atom that has two operands.
constexpr int64_t combine(AtomKind kind, int64_t left, int64_t right) {
  if (kind == AtomKind::quotient) return floor_divide(left, right);
  if (kind == AtomKind::modulo) return floor_modulo(left, right);
  return (kind == AtomKind::minimum) == (left < right) ? left : right;
}

int64_t checked_add(int64_t left, int64_t right);
int64_t checked_multiply(int64_t left, int64_t right);

}  // namespace sessile::detail
