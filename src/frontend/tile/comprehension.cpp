// The statements of Tensor Comprehensions. Each part of an expression is computed for just the
// indices that it uses, so that a product of two parts is a contraction of two views.

#include <algorithm>

#include "frontend/tile/ranges.h"
#include "ops/aggregation.h"
#include "ops/contraction.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::tile {
namespace {

using namespace ops;
using Kind = Expression::Kind;

constexpr int64_t kMostPartsAfterBindings = 100'000;

/// Replaces the names that `where` binds. A binding sees the earlier ones.
class Bindings {
 public:
  Statement apply(Statement statement) && {
    for (Clause& clause : statement.clauses) {
      if (clause.kind == Clause::Kind::existence) substitute(clause.subject);
      substitute(clause.first);
      substitute(clause.second);
      if (clause.kind == Clause::Kind::binding) values_[clause.subject.token.text] = &clause.first;
    }
    substitute(statement.value);
    return statement;
  }

 private:
  void substitute(Expression& expression) {
    if (expression.kind == Kind::name && values_.contains(expression.token.text)) {
      const Token name = expression.token;
      expression = *values_.at(name.text);
      walk(expression, [&](const Expression&) { ++added_; });
      if (added_ > kMostPartsAfterBindings)
        fail_at(name, "bindings expand to more than the limit of {} parts",
                kMostPartsAfterBindings);
      return;
    }
    for (Expression& operand : expression.operands) {
      substitute(operand);
      expression.depth = std::max(expression.depth, operand.depth + 1);
    }
    if (expression.depth > kDeepestExpression)
      fail_at(expression.token, "the expression is nested deeper than the limit of {}",
              kDeepestExpression);
  }

  std::map<std::string_view, const Expression*> values_;
  int64_t added_ = 0;
};

/// An element of an operand for each point of the statement, or zero outside the guard.
struct Part {
  Operand operand;
  Coordinates coordinates;
  Guard guard;
};

class Comprehension {
 public:
  Comprehension(const Statement& statement, Scope& scope, Origins& origins)
      : statement_(statement),
        scope_(scope),
        origins_(origins),
        ranges_(statement, scope, origins),
        shape_(ranges_.shape()),
        rank_(static_cast<int>(statement.indices.size())) {}

  void run() {
    const Token& target = statement_.target;
    const bool assigns = statement_.aggregation == "=";
    if (assigns && std::ssize(shape_) > rank_) {
      const Token& index = ranges_.indices()[rank_].name;
      fail_at(index,
              "\"{}\" appears only on the right, so elements get two assignments or more: reduce "
              "it, as with +=!",
              index.text);
    }
    check_limits(part(shape_, 0, rank_));
    Value result = assigns ? spread(evaluate(statement_.value, false), shape_) : reduce();
    if (scope_.has(target.text)) {
      scope_.update(target, {updated(result)});
      return;
    }
    if (!assigns && !statement_.starts_afresh)
      fail("\"{}\" has no values to update: put a \"!\" after the \"=\" to start afresh",
           target.text);
    for (int axis = 0; axis < rank_; ++axis) origins_[target.text].push_back(first_of(axis));
    scope_.define(target, {result});
  }

 private:
  int64_t first_of(int axis) const {
    return ranges_.indices()[axis].range.value_or(Interval()).lower;
  }

  /// The statement's shape, with ones for the indices that are not used.
  Shape shape_for(const std::vector<Expr>& expressions) const {
    Shape shape(shape_.size(), 1);
    for (const int axis : variables_of(expressions)) shape[axis] = shape_[axis];
    return shape;
  }

  static Value spread(const Part& part, const Shape& shape) {
    const Value value = settled(part.operand);
    return guarded_view(value, shape, part.guard, part.coordinates, scalar_like(value, 0));
  }

  static Part whole(const Operand& operand) {
    return {operand, axis_variables(operand.value.shape()), {}};
  }

  Value spread_alone(const Part& part) const {
    return spread(part, shape_for(join(part.coordinates, part.guard)));
  }

  Part access(const Expression& expression, bool is_conditional) const {
    const Operand& operand = scope_.find(expression.token);
    std::vector<Value> inputs = {operand.value};
    Part result{operand};
    for (const Expression& subscript : expression.operands) {
      const auto [first, last] =
          ranges_.range_of(expression.token, static_cast<int>(result.coordinates.size()));
      const int64_t size = last - first + 1;
      const auto index = ranges_.as_index(subscript);
      const Guard inside =
          index ? simplify(in_bounds({*index - first}, {size})).value_or(Guard{-1}) : Guard();
      const bool is_affine =
          index && std::ranges::all_of(index->terms(), [](const Term& term) {
            return term.factors.size() == 1 && term.factors[0]->kind == AtomKind::variable;
          });
      if (index && (inside.empty() || is_conditional || element_count(shape_) == 0)) {
        result.coordinates.push_back(*index - first);
        result.guard = join(result.guard, inside);
      } else if (is_affine) {
        fail_at(subscript.token, "this index runs from {} to {}, outside the range {}:{} of \"{}\"",
                index->interval().lower, index->interval().upper, first, last + 1,
                expression.token.text);
      } else {
        const Value table = table_for(subscript, first, size, is_conditional);
        inputs.push_back(table);
        result.coordinates.push_back(
            Expr::lookup(static_cast<int>(inputs.size()) - 1,
                         flatten(axis_variables(table.shape()), table.shape()), size));
      }
    }
    if (inputs.size() == 1) return result;
    IndexMap map = {{result.guard, 0, result.coordinates},
                    {{}, static_cast<int>(inputs.size()), {}}};
    inputs.push_back(scalar_like(operand.value, 0));
    return whole(
        {plain_view(shape_for(join(result.coordinates, result.guard)), std::move(map), inputs)});
  }

  /// A position out of range fails the run, unless a condition may be there to discard it.
  Value table_for(const Expression& subscript, int64_t first, int64_t size,
                  bool is_conditional) const {
    const Value given = spread_alone(evaluate(subscript, is_conditional));
    if (size == 0 && element_count(given.shape()) != 0) fail("the tensor has no element to read");
    Value positions = cast(given, ElementType::int64) - static_cast<double>(first);
    if (is_conditional) return clamp(positions, 0, static_cast<double>(size - 1));
    // The check would count a negative position from the end.
    positions = select(less(positions, 0.0), positions - static_cast<double>(size), positions);
    return map(Operation::checked_index,
               {positions, index_tensor(scope_.builder(), positions.shape(), size)});
  }

  Part evaluate(const Expression& expression, bool is_conditional) const {
    const Token& token = expression.token;
    if (expression.kind == Kind::number) return {literal(scope_.builder(), token)};
    if (expression.kind == Kind::name && scope_.has(token.text)) {
      const Operand& operand = scope_.find(token);
      if (operand.value.rank() != 0)
        fail_at(token, "\"{}\" is {}, and needs indices", token.text, describe(operand.value));
      return {operand};
    }
    return located(token, [&]() -> Part {
      if (ranges_.is_access(expression)) return access(expression, is_conditional);
      if (expression.kind == Kind::name || expression.kind == Kind::dimension) {
        const Expr index = ranges_.as_index(expression).value_or(0);
        if (expression.kind == Kind::dimension)
          return {weak_integer(scope_.builder(), index.offset())};
        return whole(
            {cast(index_tensor(scope_.builder(), shape_for({index}), index), ElementType::int32)});
      }
      const std::vector<Operand> operands = operands_of(expression, is_conditional);
      if (expression.kind == Kind::operation)
        return whole(apply_operator(token.text, operands, Function::Language::comprehensions));
      const auto type = type_named(token.text);
      if (!type) return whole(apply_function(token.text, operands));
      expect_count(token.text, 1, operands.size());
      return whole({cast(operands[0].value, *type)});
    });
  }

  std::vector<Operand> operands_of(const Expression& expression, bool is_conditional) const {
    const std::string_view sign = expression.token.text;
    const bool decides = sign == "?" || sign == "&&" || sign == "||";
    std::vector<Part> parts;
    std::vector<Expr> used;
    for (const Expression& operand : expression.operands) {
      const Part& part =
          parts.emplace_back(evaluate(operand, is_conditional || (decides && !parts.empty())));
      used = join(join(used, part.coordinates), part.guard);
    }
    std::vector<Operand> operands;
    for (const Part& part : parts) {
      const bool is_scalar = part.coordinates.empty() && part.guard.empty();
      operands.push_back(is_scalar ? part.operand : Operand{spread(part, shape_for(used))});
    }
    return operands;
  }

  Value reduce() const {
    const Expression& value = statement_.value;
    if (statement_.aggregation == "+" && value.kind == Kind::operation && value.token.text == "*")
      return sum_products(evaluate(value.operands[0], false), evaluate(value.operands[1], false));
    Value terms = spread(evaluate(value, false), shape_);
    if (terms.element() == ElementType::boolean && statement_.aggregation == "+")
      terms = cast(terms, ElementType::int32);
    const Operation operation = reduction_for(statement_.aggregation, terms.element());
    const Value wide = {
        scope_.builder(),
        scope_.builder().graph().convert(
            Operation::cast, terms.node(),
            is_narrow_float(terms.element()) ? ElementType::float32 : terms.element())};
    return cast(reduce_last(operation, wide, terms.rank() - rank_), terms.element());
  }

  /// The factors are widened before they are spread, as those of any other contraction are.
  Value sum_products(const Part& left, const Part& right) const {
    std::vector<Value> tensors = promote({left.operand, right.operand});
    ElementType type = tensors[0].element();
    if (left.operand.is_weak && right.operand.is_weak) type = settled({tensors[0], true}).element();
    if (type == ElementType::boolean) type = ElementType::int32;
    return cast(sum_of_products({shape_, rank_, {}, {}},
                                {{cast(tensors[0], type), left.coordinates, left.guard},
                                 {cast(tensors[1], type), right.coordinates, right.guard}}),
                type);
  }

  /// The tensor keeps its elements outside the statement's ranges.
  Value updated(const Value& values) const {
    Value old = scope_.find(statement_.target).value;
    const bool assigns = statement_.aggregation == "=";
    const Operation operation = reduction_for(statement_.aggregation, old.element());
    if (statement_.starts_afresh)
      old = broadcast_to(scalar(scope_.builder(), identity_of(operation, old.element())),
                         old.shape());
    Coordinates in_old = axis_variables(values.shape());
    Coordinates in_new = axis_variables(old.shape());
    for (int axis = 0; axis < rank_; ++axis) {
      const Interval allowed = ranges_.range_of(statement_.target, axis);
      const int64_t shift = first_of(axis) - allowed.lower;
      if (shift < 0 || shift + shape_[axis].offset() > old.size(axis).offset()) {
        fail_at(statement_.indices[axis].token, "this index leaves the range {}:{} of \"{}\"",
                allowed.lower, allowed.upper + 1, statement_.target.text);
      }
      in_old[axis] = in_old[axis] + shift;
      in_new[axis] = in_new[axis] - shift;
    }
    // An integer literal may start what floats are then added to.
    const std::vector<Value> both = promote({{old}, {values}});
    Value result = both[1];
    if (!assigns && !statement_.starts_afresh) {
      result = map(reduction_for(statement_.aggregation, result.element()),
                   {view(both[0], values.shape(), in_old), result});
    }
    if (old.shape() == values.shape()) return result;
    if (element_count(values.shape()) == 0) return both[0];
    return view(
        old.shape(),
        {{in_bounds(in_new, values.shape()), 0, in_new}, {{}, 1, axis_variables(old.shape())}},
        {result, both[0]});
  }

  const Statement& statement_;
  Scope& scope_;
  Origins& origins_;
  Ranges ranges_;
  Shape shape_;
  int rank_;
};

}  // namespace

void evaluate_comprehension(const Statement& statement, Scope& scope, Origins& origins) {
  const Token& target = statement.target;
  if (scope.has(target.text) && scope.find(target).value.rank() != std::ssize(statement.indices)) {
    const Value& old = scope.find(target).value;
    fail("expected {} indices for \"{}\", which is {}, found {}", old.rank(), target.text,
         describe(old), statement.indices.size());
  }
  const Statement expanded = Bindings().apply(statement);
  Comprehension(expanded, scope, origins).run();
}

}  // namespace sessile::tile
