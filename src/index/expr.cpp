#include "index/expr.h"

#include <algorithm>
#include <array>
#include <compare>
#include <tuple>

#include "base/error.h"
#include "base/hash.h"
#include "index/atom.h"

namespace sessile {

struct Expr::Sum {
  std::vector<Term> terms;
  Interval interval;
  uint64_t hash = 0;
  int64_t complexity = 0;
  bool has_variables = false;
};

namespace {

constexpr int64_t kUnbounded = Interval::kUnbounded;

int64_t saturate(int64_t value) { return std::clamp(value, -kUnbounded, kUnbounded); }

int64_t multiply_bounds(int64_t left, int64_t right) {
  int64_t product = 0;
  if (!__builtin_mul_overflow(left, right, &product)) return saturate(product);
  return (left < 0) == (right < 0) ? kUnbounded : -kUnbounded;
}

Interval multiply(Interval left, Interval right) {
  const auto [lower, upper] = std::minmax(
      {multiply_bounds(left.lower, right.lower), multiply_bounds(left.lower, right.upper),
       multiply_bounds(left.upper, right.lower), multiply_bounds(left.upper, right.upper)});
  return {lower, upper};
}

/// `infinity` is the bound that absorbs: the negative one for lower bounds.
int64_t add_bounds(int64_t left, int64_t right, int64_t infinity) {
  if (left == infinity || right == infinity) return infinity;
  int64_t sum = 0;
  return __builtin_add_overflow(left, right, &sum) ? left : saturate(sum);
}

Interval add(Interval left, Interval right) {
  return {add_bounds(left.lower, right.lower, -kUnbounded),
          add_bounds(left.upper, right.upper, kUnbounded)};
}

std::strong_ordering compare(const Atom& left, const Atom& right) {
  const auto order = std::tie(left->kind, left->number) <=> std::tie(right->kind, right->number);
  if (order != 0 || left->hash == right->hash) return order;
  const auto first = detail::order_of(left->left, right->left);
  return first != 0 ? first : detail::order_of(left->right, right->right);
}

std::strong_ordering compare_terms(const Term& left, const Term& right) {
  const auto order =
      std::lexicographical_compare_three_way(left.factors.begin(), left.factors.end(),
                                             right.factors.begin(), right.factors.end(), compare);
  return order != 0 ? order : left.coefficient <=> right.coefficient;
}

bool precedes(const Term& left, const Term& right) {
  return std::ranges::lexicographical_compare(
      left.factors, right.factors, [](const Atom& a, const Atom& b) { return compare(a, b) < 0; });
}

bool same_factors(const Term& left, const Term& right) {
  return std::ranges::equal(left.factors, right.factors, same_atom);
}

void combine_like_terms(std::vector<Term>& terms) {
  std::ranges::sort(terms, precedes);
  std::vector<Term> combined;
  combined.reserve(terms.size());
  for (Term& term : terms) {
    if (!combined.empty() && same_factors(combined.back(), term)) {
      combined.back().coefficient =
          detail::checked_add(combined.back().coefficient, term.coefficient);
    } else {
      combined.push_back(std::move(term));
    }
  }
  std::erase_if(combined, [](const Term& term) { return term.coefficient == 0; });
  terms = std::move(combined);
}

Interval index_interval(const Expr& extent) {
  const int64_t upper = extent.interval().upper;
  return {0, upper == kUnbounded ? upper : std::max<int64_t>(upper - 1, 0)};
}

}  // namespace

namespace detail {

std::strong_ordering order_of(const Expr& left, const Expr& right) {
  const std::span<const Term> first = left.terms();
  const std::span<const Term> second = right.terms();
  const auto order = std::lexicographical_compare_three_way(
      first.begin(), first.end(), second.begin(), second.end(), compare_terms);
  return order != 0 ? order : left.offset() <=> right.offset();
}

int64_t checked_add(int64_t left, int64_t right) {
  int64_t sum = 0;
  if (__builtin_add_overflow(left, right, &sum)) fail("a size or an index overflows 64 bits");
  return sum;
}

int64_t checked_multiply(int64_t left, int64_t right) {
  int64_t product = 0;
  if (__builtin_mul_overflow(left, right, &product)) fail("a size or an index overflows 64 bits");
  return product;
}

Expr make_atom(AtomKind kind, int number, Expr left, Expr right, Interval interval,
               std::string name) {
  const uint64_t hash =
      mix(mix(mix(static_cast<uint64_t>(kind), number), left.hash()), right.hash());
  return Expr::from_atom(std::make_shared<const AtomNode>(
      AtomNode{kind, number, std::move(left), std::move(right), std::move(name), interval, hash}));
}

bool varies(const AtomNode& atom) {
  return atom.kind == AtomKind::variable || atom.kind == AtomKind::lookup ||
         atom.left.has_variables() || atom.right.has_variables();
}

Expr term_as_expr(const Term& term) { return Expr::from_terms({term}); }

Expr cofactor(const Term& term, size_t position) {
  Term rest = term;
  rest.factors.erase(rest.factors.begin() + static_cast<std::ptrdiff_t>(position));
  return rest.factors.empty() ? Expr(rest.coefficient) : Expr::from_terms({std::move(rest)});
}

}  // namespace detail

bool same_atom(const Atom& left, const Atom& right) {
  return left == right ||
         (compare(left, right) == 0 && left->left == right->left && left->right == right->right);
}

Expr Expr::symbol(int number, std::string name, Interval range, int64_t typical) {
  AtomNode symbol =
      *detail::make_atom(AtomKind::symbol, number, 0, 0,
                         {saturate(range.lower), saturate(range.upper)}, std::move(name))
           .atom();
  symbol.typical = typical;
  return from_atom(std::make_shared<const AtomNode>(std::move(symbol)));
}

Expr Expr::variable(int number, const Expr& extent) {
  if (extent == 1) return 0;
  const auto make = [&] {
    return detail::make_atom(AtomKind::variable, number, 0, extent, index_interval(extent));
  };
  if (!extent.constant()) return make();
  // Searches ask for the same few again and again, and each takes several allocations.
  thread_local std::array<std::tuple<int, int64_t, std::optional<Expr>>, 256> recent;
  auto& [own_number, own_extent, known] = recent[mix(number, extent.offset()) % recent.size()];
  if (!known || own_number != number || own_extent != extent.offset())
    std::tie(own_number, own_extent, known) = std::tuple(number, extent.offset(), make());
  return *known;
}

Expr Expr::lookup(int table, const Expr& position, const Expr& extent) {
  return detail::make_atom(AtomKind::lookup, table, position, extent, index_interval(extent));
}

Expr Expr::from_atom(Atom atom) { return from_terms({Term{1, {std::move(atom)}}}); }

Expr Expr::from_terms(std::vector<Term> terms, int64_t offset) {
  if (terms.size() > 1 || (terms.size() == 1 && terms[0].coefficient == 0)) {
    combine_like_terms(terms);
  }
  Expr result(offset);
  if (terms.empty()) return result;
  auto sum = std::make_shared<Sum>();
  for (const Term& term : terms) {
    Interval product = {saturate(term.coefficient), saturate(term.coefficient)};
    sum->hash = mix(sum->hash, term.coefficient);
    for (const Atom& factor : term.factors) {
      product = multiply(product, factor->interval);
      sum->hash = mix(sum->hash, factor->hash);
      sum->complexity += 1 + factor->left.complexity() + factor->right.complexity();
      sum->has_variables = sum->has_variables || detail::varies(*factor);
    }
    sum->interval = add(sum->interval, product);
  }
  sum->terms = std::move(terms);
  result.sum_ = std::move(sum);
  return result;
}

std::span<const Term> Expr::terms() const {
  return sum_ ? std::span<const Term>(sum_->terms) : std::span<const Term>();
}

const AtomNode* Expr::atom() const {
  if (offset_ != 0 || terms().size() != 1) return nullptr;
  const Term& term = terms()[0];
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors[0].get() : nullptr;
}

Interval Expr::interval() const {
  const Interval offset = {saturate(offset_), saturate(offset_)};
  return sum_ ? add(sum_->interval, offset) : offset;
}

uint64_t Expr::hash() const { return mix(sum_ ? sum_->hash : 0, offset_); }
int64_t Expr::complexity() const { return sum_ ? sum_->complexity : 0; }
bool Expr::has_variables() const { return sum_ && sum_->has_variables; }

bool operator==(const Expr& left, const Expr& right) {
  if (left.offset_ != right.offset_) return false;
  if (left.sum_ == right.sum_) return true;
  return left.hash() == right.hash() &&
         std::ranges::equal(left.terms(), right.terms(), [](const Term& a, const Term& b) {
           return a.coefficient == b.coefficient && same_factors(a, b);
         });
}

Expr operator+(const Expr& left, const Expr& right) {
  const int64_t offset = detail::checked_add(left.offset_, right.offset_);
  if (!left.sum_ || !right.sum_) {
    Expr sum = left.sum_ ? left : right;
    sum.offset_ = offset;
    return sum;
  }
  std::vector<Term> terms(left.terms().begin(), left.terms().end());
  terms.insert(terms.end(), right.terms().begin(), right.terms().end());
  Expr sum = Expr::from_terms(std::move(terms), offset);
  while (auto joined = detail::join_digits(sum)) sum = *std::move(joined);
  return sum;
}

Expr operator-(const Expr& left, const Expr& right) { return left + (-right); }
Expr operator-(const Expr& operand) { return operand * -1; }

Expr operator*(const Expr& left, const Expr& right) {
  if (left == 1) return right;
  if (right == 1) return left;
  std::vector<Term> terms;
  const auto add_scaled = [&](const Expr& expression, int64_t scale) {
    if (scale == 0) return;
    for (const Term& term : expression.terms()) {
      terms.push_back({detail::checked_multiply(term.coefficient, scale), term.factors});
    }
  };
  add_scaled(left, right.offset());
  add_scaled(right, left.offset());
  for (const Term& first : left.terms()) {
    for (const Term& second : right.terms()) {
      Term& product = terms.emplace_back();
      product.coefficient = detail::checked_multiply(first.coefficient, second.coefficient);
      std::ranges::merge(first.factors, second.factors, std::back_inserter(product.factors),
                         [](const Atom& a, const Atom& b) { return compare(a, b) < 0; });
    }
  }
  return Expr::from_terms(std::move(terms),
                          detail::checked_multiply(left.offset(), right.offset()));
}

}  // namespace sessile
