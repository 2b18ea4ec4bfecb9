#include "frontend/tile/ranges.h"

#include <algorithm>
#include <set>
#include <utility>

namespace sessile::tile {
namespace {

using Kind = Expression::Kind;

constexpr int64_t kFar = Expr::kLargestSymbol;

/// An index without a range yet is the symbol of its number.
std::set<int> unresolved_in(const Expr& expression) {
  std::set<int> numbers;
  visit_atoms(expression, [&](const Atom& atom) {
    if (atom->kind == AtomKind::symbol) numbers.insert(atom->number);
  });
  return numbers;
}

/// The largest range of the one unresolved index that keeps the expression within `allowed`,
/// whatever the others are.
std::optional<Interval> largest_range(const Expr& expression, Interval allowed) {
  const auto is_open = [](const Term& term) {
    return !unresolved_in(Expr::from_terms({term})).empty();
  };
  if (std::ranges::count_if(expression.terms(), is_open) != 1) return std::nullopt;
  const Term& term = *std::ranges::find_if(expression.terms(), is_open);
  if (term.factors.size() != 1) return std::nullopt;
  const Interval rest = (expression - Expr::from_terms({term})).interval();
  Expr lower = Expr(allowed.lower) - rest.lower;
  Expr upper = Expr(allowed.upper) - rest.upper;
  if (term.coefficient < 0) lower = -std::exchange(upper, -lower);
  const int64_t step = std::abs(term.coefficient);
  lower = ceiling_divide(lower, step);
  upper = upper / step;
  const AtomNode& atom = *term.factors[0];
  if (atom.kind == AtomKind::symbol) return Interval{lower.offset(), upper.offset()};
  if (atom.kind != AtomKind::quotient || !atom.right.constant()) return std::nullopt;
  return largest_range(atom.left,
                       {(lower * atom.right).offset(), ((upper + 1) * atom.right - 1).offset()});
}

std::optional<Expr> calculate(std::string_view sign, const std::vector<Expr>& x) {
  if (x.size() == 1) return sign == "-" ? std::optional(-x[0]) : std::nullopt;
  if (x.size() == 3 && sign == "?" && x[0].constant()) return x[0] != 0 ? x[1] : x[2];
  if (x.size() != 2) return std::nullopt;
  if (sign == "+") return x[0] + x[1];
  if (sign == "-") return x[0] - x[1];
  if (sign == "*") return x[0] * x[1];
  if (sign == "min") return minimum(x[0], x[1]);
  if (sign == "max") return maximum(x[0], x[1]);
  if (!is_nonnegative(x[1] - 1)) return std::nullopt;
  if (sign == "/") return x[0] / x[1];
  return sign == "%" ? std::optional(x[0] % x[1]) : std::nullopt;
}

}  // namespace

Ranges::Ranges(const Statement& statement, const Scope& scope, const Origins& origins)
    : scope_(scope), origins_(origins) {
  std::vector<Subscript> subscripts;
  for (const Expression& index : statement.indices) {
    const size_t axis = indices_.size();
    if (scope.has(index.token.text))
      fail_at(index.token, "expected an index, but \"{}\" is a tensor or a size", index.token.text);
    note_index(index.token);
    if (indices_.size() == axis)
      fail_at(index.token, "the left side repeats \"{}\"", index.token.text);
    if (scope.has(statement.target.text))
      subscripts.push_back({&index, range_of(statement.target, static_cast<int>(axis))});
  }
  collect(statement.value, subscripts);
  const size_t used = indices_.size();
  for (const Clause& clause : statement.clauses) {
    if (clause.kind == Clause::Kind::existence) collect(clause.subject, subscripts);
    if (clause.kind != Clause::Kind::range) continue;
    const Token& name = clause.subject.token;
    if (scope.has(name.text))
      fail_at(name, "expected an index, but \"{}\" is a tensor or a size", name.text);
    const Interval range{bound_of(clause.first), bound_of(clause.second) - 1};
    note_index(name).range = range;
  }
  while (resolve_some(subscripts, statement.indices.size())) {
  }
  for (const auto& [name, range] : indices_) {
    if (!range) {
      fail_at(name,
              "the range of the index \"{}\" is unbounded: state it, as in \"where {} in 0:3\"",
              name.text, name.text);
    }
    if (range->upper < range->lower - 1)
      fail_at(name, "the index \"{}\" has the range {}:{}, which ends before it starts", name.text,
              range->lower, range->upper + 1);
  }
  // One that only a clause names adds no terms.
  indices_.resize(used);
}

Shape Ranges::shape() const {
  Shape shape;
  for (const Index& index : indices_) {
    const Interval range = index.range.value_or(Interval());
    shape.emplace_back(range.upper - range.lower + 1);
  }
  return shape;
}

bool Ranges::is_access(const Expression& expression) const {
  return expression.kind == Kind::call && scope_.has(expression.token.text);
}

Interval Ranges::range_of(const Token& tensor, int axis) const {
  const auto origin = origins_.find(tensor.text);
  const int64_t first = origin == origins_.end() ? 0 : origin->second[axis];
  return {first, first + scope_.find(tensor).value.size(axis).offset() - 1};
}

std::optional<Expr> Ranges::as_index(const Expression& expression) const {
  const Token& token = expression.token;
  const auto known = [](const Operand& operand) -> std::optional<Expr> {
    return as_integer(operand);
  };
  if (expression.kind == Kind::number) return known(literal(scope_.builder(), token));
  if (expression.kind == Kind::dimension) {
    const Value& tensor = scope_.find(token).value;
    const int64_t axis = bound_of(expression.operands[0]);
    return located(token, [&] { return tensor.size(ops::normalize_axis(axis, tensor.rank())); });
  }
  if (expression.kind == Kind::name) {
    if (scope_.has(token.text)) return known(scope_.find(token));
    const auto index =
        std::ranges::find(indices_, token.text, [](const Index& each) { return each.name.text; });
    if (index == indices_.end()) return std::nullopt;
    const auto number = static_cast<int>(index - indices_.begin());
    if (!index->range) return Expr::symbol(number, "", {-kFar, kFar});
    const auto [lower, upper] = index->range.value_or(Interval());
    return Expr::variable(number, std::max<int64_t>(upper - lower + 1, 0)) + lower;
  }
  if (is_access(expression)) return std::nullopt;
  std::vector<Expr> operands;
  for (const Expression& operand : expression.operands) {
    const auto index = as_index(operand);
    if (!index) return std::nullopt;
    operands.push_back(*index);
  }
  return located(token, [&] { return calculate(token.text, operands); });
}

void Ranges::collect(const Expression& expression, std::vector<Subscript>& subscripts) {
  walk(expression, [&](const Expression& part) {
    if (part.kind == Kind::name && !scope_.has(part.token.text)) note_index(part.token);
    if (!is_access(part)) return;
    const Value& tensor = scope_.find(part.token).value;
    if (tensor.rank() != std::ssize(part.operands)) {
      fail_at(part.token, "expected {} indices for \"{}\", which is {}, found {}", tensor.rank(),
              part.token.text, describe(tensor), part.operands.size());
    }
    for (int axis = 0; axis < tensor.rank(); ++axis)
      subscripts.push_back({&part.operands[axis], range_of(part.token, axis)});
  });
}

Ranges::Index& Ranges::note_index(const Token& name) {
  const auto found =
      std::ranges::find(indices_, name.text, [](const Index& each) { return each.name.text; });
  if (found != indices_.end()) return *found;
  if (indices_.size() == kLargestRank)
    fail_at(name, "the statement has more than the limit of {} indices", kLargestRank);
  return indices_.emplace_back(Index{name});
}

int64_t Ranges::bound_of(const Expression& expression) const {
  const auto bound = as_index(expression).value_or(Expr::symbol(0, "")).constant();
  if (!bound || *bound > kFar || *bound < -kFar)
    fail_at(expression.token, "expected a whole number that follows from sizes, up to {}", kFar);
  return *bound;
}

bool Ranges::resolve_some(const std::vector<Subscript>& subscripts, size_t left_count) {
  std::map<size_t, Interval> found;
  for (const auto& [expression, allowed] : subscripts) {
    const Expr index = as_index(*expression).value_or(0);
    const std::set<int> open = unresolved_in(index);
    const auto range = open.size() == 1 ? largest_range(index, allowed) : std::nullopt;
    if (!range) continue;
    Interval& all = found.try_emplace(*open.begin(), *range).first->second;
    all = {std::max(all.lower, range->lower), std::min(all.upper, range->upper)};
  }
  for (auto& [number, range] : found) {
    // A tensor has no elements at negative positions.
    if (number < left_count) range.lower = std::max<int64_t>(range.lower, 0);
    indices_[number].range = range;
  }
  return !found.empty();
}

}  // namespace sessile::tile
