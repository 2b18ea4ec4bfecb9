// Tile's contractions. Their indices become an affine system, whose solution is a plain reduction.

#include "ops/contraction.h"

#include <algorithm>
#include <numeric>

#include "frontend/tile/scope.h"
#include "ops/aggregation.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::tile {
namespace {

using namespace ops;
using Kind = Expression::Kind;

constexpr size_t kMostIndices = kLargestRank;
/// Assignments whose clashes the solver cannot rule out are tried tuple by tuple.
constexpr int64_t kMostTriedTuples = 1 << 26;

bool is_index(const Expression& expression) {
  const char first = expression.token.text[0];
  return expression.kind == Kind::name && (first < 'A' || first > 'Z');
}

bool has_indices(const Expression& expression) {
  bool found = false;
  walk(expression, [&](const Expression& part) { found |= is_index(part); });
  return found;
}

struct Fraction {
  Affine numerator;
  int64_t denominator = 1;
};

/// `Expr` raises an error where this overflows.
int64_t times(int64_t left, int64_t right) { return (Expr(left) * right).offset(); }

Fraction reduced(Fraction fraction) {
  int64_t divisor = std::gcd(fraction.denominator, fraction.numerator.offset.offset());
  for (const int64_t each : fraction.numerator.coefficients) divisor = std::gcd(divisor, each);
  for (int64_t& each : fraction.numerator.coefficients) each /= divisor;
  return {{fraction.numerator.coefficients, fraction.numerator.offset / divisor},
          fraction.denominator / divisor};
}

/// The most tuples that one element has under a guard, counting no further than two. The element is
/// left in `point`.
int64_t most_tuples(const Guard& guard, const Tuples& tuples, std::vector<int64_t>& point) {
  const std::set<int> used = variables_of(guard);
  const std::vector<int> axes(used.begin(), used.end());
  int64_t most = 0;
  int64_t count = 0;
  for (int64_t tried = 0; tried < kMostTriedTuples; ++tried) {
    const auto holds = [&](const Expr& condition) { return evaluate(condition, {}, point) >= 0; };
    count += std::ranges::all_of(guard, holds) ? 1 : 0;
    most = std::max(most, count);
    auto axis = axes.rbegin();
    if (most > 1) return most;
    for (; axis != axes.rend() && ++point[*axis] == tuples.shape[*axis]; ++axis) point[*axis] = 0;
    if (axis == axes.rend()) return most;
    if (*axis < tuples.result_rank) count = 0;
  }
  fail("cannot show that no element is assigned twice, within the limit of {} tuples",
       kMostTriedTuples);
}

bool assigns_twice(const Tuples& tuples) {
  if (tuples.reduced_axes().empty() || element_count(tuples.result_shape()) == 0) return false;
  const std::set<int> guarded = variables_of(tuples.guard);
  bool has_two =
      std::ranges::any_of(tuples.reduced_axes(), [&](int axis) { return !guarded.contains(axis); });
  std::vector<int64_t> point(tuples.shape.size());
  for (const Guard& part : independent_parts(tuples.guard)) {
    const int64_t most = most_tuples(part, tuples, point);
    if (most == 0) return false;
    has_two |= most > 1;
  }
  return has_two;
}

class Contraction {
 public:
  Contraction(const Statement& statement, Scope& scope) : statement_(statement), scope_(scope) {
    for (size_t axis = 0; axis < statement.indices.size(); ++axis) {
      const int64_t size = evaluate_size(statement.sizes[axis], scope);
      if (size < 0)
        fail_at(statement.sizes[axis].token, "expected a size of at least 0, found {}", size);
      shape_.emplace_back(size);
      system_.outputs.push_back(index_of(statement.indices[axis]));
    }
    check_limits(shape_);
    add_accesses(statement.value);
    for (const Clause& clause : statement.clauses) {
      system_.ranges.push_back(
          {index_of(clause.subject), std::max<int64_t>(evaluate_size(clause.first, scope), 0)});
    }
    choose_types();
  }

  Value evaluate() {
    const AffineSolution solution = solve(system_, axis_variables(shape_), kLargestRank);
    if (solution.unbounded) {
      // A quotient is bounded if its dividend is, and comes later.
      const Token& index = *indices_.at(*solution.unbounded);
      fail_at(index, "the index \"{}\" is unbounded: constrain it, as in \"{} < 3\"", index.text,
              index.text);
    }
    if (statement_.aggregation == "=" && assigns_twice(tuples_of(system_, shape_))) {
      fail(
          "\"{}\" gets two assignments to one element: aggregate with +, *, > or <, or constrain "
          "the indices",
          statement_.target.text);
    }
    const Value result = aggregate(
        system_, shape_, [&](const Tuples& tuples) { return cast(reduce(tuples), result_type_); });
    // An empty sum is zero anyway.
    if (!statement_.otherwise && operation_ == Operation::add) return result;
    const Value otherwise = statement_.otherwise ? located(statement_.otherwise->token,
                                                           [&] { return default_values(); })
                                                 : scalar_like(result, 0);
    const Value is_written = has_tuples(scope_.builder(), tuples_of(system_, shape_));
    return is_written ? select(is_written, result, otherwise) : result;
  }

 private:
  Fraction fraction_of(const Expression& expression) {
    const Token& token = expression.token;
    if (!has_indices(expression)) return {{{}, evaluate_size(expression, scope_)}};
    if (is_index(expression)) {
      const auto is_same = [&](const Token* known) {
        return known != nullptr && known->text == token.text;
      };
      const auto number = std::ranges::find_if(indices_, is_same) - indices_.begin();
      if (number == std::ssize(indices_)) add_unknown(&token);
      return {Affine::unknown(static_cast<int>(number))};
    }
    const std::string_view sign = token.kind == Token::Kind::number ? "*" : token.text;
    if (sign != "+" && sign != "-" && sign != "*" && sign != "/")
      fail_at(token, "an index takes only +, -, * and /");
    Fraction left = fraction_of(expression.operands[0]);
    if (expression.operands.size() == 1) return {left.numerator * -1, left.denominator};
    Fraction right = fraction_of(expression.operands[1]);
    if (sign == "+" || sign == "-") {
      return reduced({left.numerator * right.denominator +
                          right.numerator * (sign == "+" ? left.denominator : -left.denominator),
                      times(left.denominator, right.denominator)});
    }
    if (sign == "*" && right.numerator.has_unknowns()) std::swap(left, right);
    if (right.numerator.has_unknowns())
      fail_at(token, "an index must be affine: it can be multiplied and divided only by sizes");
    int64_t above = right.numerator.offset.offset();
    int64_t below = right.denominator;
    if (sign == "/") std::swap(above, below);
    if (below == 0) fail_at(token, "division by zero");
    return reduced(
        {left.numerator * (below < 0 ? -above : above), times(left.denominator, std::abs(below))});
  }

  void add_unknown(const Token* index) {
    if (indices_.size() == 2 * kMostIndices)
      fail("the contraction has more than the limit of {} indices", 2 * kMostIndices);
    indices_.push_back(index);
    ++system_.unknowns;
  }

  /// A fraction counts only where it is whole, and so is an unknown of its own.
  Affine index_of(const Expression& expression) {
    const auto [numerator, denominator] = fraction_of(expression);
    if (denominator == 1) return numerator;
    Affine quotient = Affine::unknown(system_.unknowns);
    add_unknown(nullptr);
    system_.zeros.push_back(numerator + quotient * -denominator);
    return quotient;
  }

  void add_accesses(const Expression& expression) {
    if (expression.kind == Kind::operation) {
      for (const Expression& operand : expression.operands) add_accesses(operand);
      return;
    }
    const Value& tensor = tensors_.emplace_back(settled(scope_.find(expression.token)));
    if (tensor.rank() != std::ssize(expression.operands)) {
      fail_at(expression.token, "expected {} indices for \"{}\", which is {}, found {}",
              tensor.rank(), expression.token.text, describe(tensor), expression.operands.size());
    }
    for (int axis = 0; axis < tensor.rank(); ++axis)
      system_.ranges.push_back({index_of(expression.operands[axis]), tensor.size(axis)});
  }

  std::string_view combination() const {
    return tensors_.size() == 1 ? std::string_view() : statement_.value.token.text;
  }

  void choose_types() {
    if (tensors_.size() > 1) {
      std::ranges::copy(promote({{tensors_[0]}, {tensors_[1]}}), tensors_.begin());
    }
    result_type_ = tensors_.back().element();
    const bool adds = statement_.aggregation == "+";
    if (combination() == "==" && !(adds && is_float(result_type_))) {
      result_type_ = ElementType::boolean;
    }
    const bool calculates = combination() == "*" || combination() == "+";
    if (result_type_ == ElementType::boolean && (adds || calculates)) {
      result_type_ = ElementType::int32;
      if (combination() != "==") tensors_.back() = cast(tensors_.back(), result_type_);
      if (calculates) tensors_[0] = cast(tensors_[0], result_type_);
    }
    const bool is_boolean = result_type_ == ElementType::boolean;
    // An assignment has at most one term.
    operation_ = reduction_for(statement_.aggregation != "=" ? statement_.aggregation
                               : is_boolean                  ? ">"
                                                             : "+",
                               result_type_);
  }

  Value default_values() const {
    const Operand given = evaluate_elementwise(statement_.otherwise.value_or(Expression()), scope_);
    return broadcast_to(cast(given.value, result_type_), shape_);
  }

  Value reduce(const Tuples& tuples) {
    std::vector<Factor> factors;
    int first = 0;
    for (const Value& tensor : tensors_) {
      const Coordinates at = part(tuples.values, first, first + tensor.rank());
      factors.push_back({tensor, at, in_bounds(at, tensor.shape())});
      first += tensor.rank();
    }
    const bool may_pad = scope_.assumed_finite() != nullptr || !is_float(result_type_);
    if (operation_ == Operation::add && (factors.size() == 1 || (combination() == "*" && may_pad)))
      return sum_of_products(tuples, std::move(factors), scope_.assumed_finite());

    const ElementType type = is_narrow_float(result_type_) ? ElementType::float32 : result_type_;
    const Value identity = scalar(scope_.builder(), identity_of(operation_, type));
    const Value terms = factors.size() == 1
                            ? guarded_view(widen(tensors_[0]), tuples.shape, tuples.guard,
                                           factors[0].coordinates, identity)
                            : guarded_view(combine(tuples.shape, factors, type), tuples.shape,
                                           tuples.guard, axis_variables(tuples.shape), identity);
    return reduce_last(operation_, terms, terms.rank() - tuples.result_rank);
  }

  /// Builds bare nodes, since the terms may be more than a tensor could hold.
  Value combine(const Shape& shape, const std::vector<Factor>& factors, ElementType type) const {
    graph::Graph& graph = scope_.builder().graph();
    std::vector<graph::NodeId> views;
    for (const Factor& factor : factors) {
      const Value wide = widen(factor.tensor);
      views.push_back(
          guarded_view(wide, shape, factor.guard, factor.coordinates, scalar_like(wide, 0)).node());
    }
    const Operation operation = combination() == "*"   ? Operation::multiply
                                : combination() == "+" ? Operation::add
                                                       : Operation::equal;
    graph::NodeId terms = graph.map(operation, {views[0], views[1]});
    if (views.size() == 3) {
      const Value zeros = plain_view(scalar(scope_.builder(), {type, 0}), shape, {});
      terms = graph.map(Operation::select, {terms, views[2], zeros.node()});
    }
    return {scope_.builder(), graph.convert(Operation::cast, terms, type)};
  }

  const Statement& statement_;
  Scope& scope_;
  Shape shape_;
  AffineSystem system_;
  /// For each unknown, where it is first named. A quotient has null.
  std::vector<const Token*> indices_;
  /// In the order of their ranges in the system.
  std::vector<Value> tensors_;
  ElementType result_type_ = ElementType::float32;
  Operation operation_ = Operation::add;
};

}  // namespace

Value evaluate_contraction(const Statement& statement, Scope& scope) {
  return Contraction(statement, scope).evaluate();
}

}  // namespace sessile::tile
