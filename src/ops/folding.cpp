#include "ops/folding.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/faults.h"

namespace sessile::ops {
namespace {

/// Exporters write "no limit" as a number near 2^63, which no size comes close to.
constexpr int64_t kHuge = int64_t{1} << 60;

bool is_huge(const Expr& value) {
  return value.constant() && (value.offset() >= kHuge || value.offset() <= -kHuge);
}

bool holds_expressions(ElementType type) {
  return type == ElementType::int64 || type == ElementType::int32 || type == ElementType::boolean;
}

bool is_constant(const Value& value) { return value.constant() != nullptr; }

Expr truncating_quotient(const Expr& dividend, const Expr& positive_divisor) {
  return maximum(dividend, 0) / positive_divisor - maximum(-dividend, 0) / positive_divisor;
}

std::optional<Expr> apply_with_huge(Operation operation, const Expr& left, const Expr& right) {
  const bool is_left_smaller = is_huge(left) ? left.offset() < 0 : right.offset() > 0;
  switch (operation) {
    case Operation::minimum:
      return is_left_smaller ? left : right;
    case Operation::maximum:
      return is_left_smaller ? right : left;
    case Operation::less:
    case Operation::less_or_equal:
      return is_left_smaller ? 1 : 0;
    case Operation::equal:
      return 0;
    default:
      return std::nullopt;
  }
}

std::optional<Expr> apply_to_integers(Operation operation, const std::vector<Expr>& operands) {
  const Expr& left = operands.front();
  const Expr& right = operands.back();
  switch (operation) {
    case Operation::add:
      return left + right;
    case Operation::subtract:
      return left - right;
    case Operation::multiply:
      return left * right;
    case Operation::divide:
    case Operation::remainder: {
      const bool is_divide = operation == Operation::divide;
      if (is_nonnegative(right - 1)) {
        if (!is_divide && is_nonnegative(left)) return left % right;
        const Expr quotient = is_nonnegative(left)    ? left / right
                              : is_nonnegative(-left) ? -(-left / right)
                                                      : truncating_quotient(left, right);
        return is_divide ? quotient : left - quotient * right;
      }
      // A size that divides is not zero in any run that means something.
      if (!is_nonnegative(left) || !is_nonnegative(right) || right == 0) return std::nullopt;
      return is_divide ? exact_quotient(left, right).value_or(left / right) : left % right;
    }
    case Operation::minimum:
      return minimum(left, right);
    case Operation::maximum:
      return maximum(left, right);
    case Operation::negate:
      return -left;
    case Operation::absolute:
      return magnitude(left);
    case Operation::less:
      return is_less(left, right);
    case Operation::less_or_equal:
      return 1 - is_less(right, left);
    case Operation::equal:
      return is_equal(left, right);
    case Operation::select:
      return right + left * (operands[1] - right);
    case Operation::cast:
      return left;
    default:
      return std::nullopt;
  }
}

std::optional<Expr> apply_to_expressions(Operation operation, ElementType result,
                                         const std::vector<Expr>& operands) {
  const Expr& left = operands.front();
  const Expr& right = operands.back();
  if (operation == Operation::select && left.constant()) return left == 0 ? right : operands[1];
  if (std::ranges::any_of(operands, is_huge)) return apply_with_huge(operation, left, right);
  if (result == ElementType::boolean) {
    if (operation == Operation::bitwise_and) return minimum(left, right);
    if (operation == Operation::bitwise_or) return maximum(left, right);
    if (operation == Operation::bitwise_xor) return magnitude(left - right);
    if (operation == Operation::bitwise_not) return 1 - left;
    if (operation == Operation::cast) return 1 - is_equal(left, 0);
  }
  return apply_to_integers(operation, operands);
}

/// Where an operand holds the element that broadcasts to `position` of `shape`.
int64_t broadcast_position(const Shape& operand, const Shape& shape, int64_t position) {
  int64_t result = 0;
  int64_t stride = 1;
  for (size_t back = 1; back <= operand.size(); ++back) {
    const int64_t size = shape[shape.size() - back].offset();
    const int64_t own_size = operand[operand.size() - back].offset();
    result += position % size % own_size * stride;
    position /= size;
    stride *= own_size;
  }
  return result;
}

Literal apply_to_literals(Operation operation, ElementType result,
                          const std::vector<Literal>& operands) {
  if (operation == Operation::checked_index) {
    const int64_t index = operands[0].as_integer();
    const int64_t extent = operands[1].as_integer();
    if (index < -extent || index >= extent) throw Error(describe_fault(index, extent));
  }
  return apply(operation, result, operands);
}

struct Origin {
  int source = 0;
  int64_t position = 0;
};

/// Where one element of a view comes from, if that is fixed. `table` reads a lookup table.
std::optional<Origin> trace(const Shape& shape, const IndexMap& map, int64_t position,
                            const std::function<const Shape&(int)>& shape_of,
                            const std::function<std::optional<Expr>(int, int64_t)>& table) {
  const Coordinates point = unflatten(position, shape);
  Replacement at_point = [&](const AtomNode& atom) -> std::optional<Expr> {
    if (atom.kind == AtomKind::variable) return point[atom.number];
    if (atom.kind != AtomKind::lookup) return std::nullopt;
    const auto entry = replace(atom.left, at_point).constant();
    return entry ? table(atom.number, *entry) : std::nullopt;
  };
  for (const Piece& piece : map) {
    Guard guard;
    for (const Expr& condition : piece.guard) guard.push_back(replace(condition, at_point));
    const auto rest = simplify(guard);
    if (!rest) continue;
    const Expr place = replace(flatten(piece.coordinates, shape_of(piece.source)), at_point);
    if (!rest->empty() || !place.constant()) break;
    return Origin{piece.source, place.offset()};
  }
  return std::nullopt;
}

/// A float that is a size, or a simple fraction of one.
struct Fraction {
  Expr numerator;
  int64_t denominator = 1;

  /// Other fractions were rounded, which is harmless only just before rounding to an integer.
  bool is_exact() const { return (denominator & (denominator - 1)) == 0; }
};

constexpr int64_t kLargestDenominator = 1 << 10;

std::optional<Fraction> combine(Operation operation, const Fraction& left, const Fraction& right) {
  if (operation == Operation::floor) return Fraction{left.numerator / left.denominator};
  if (operation == Operation::ceiling) {
    return Fraction{ceiling_divide(left.numerator, left.denominator)};
  }
  if (!left.is_exact() || !right.is_exact()) return std::nullopt;
  const Expr first = left.numerator * right.denominator;
  const Expr second = right.numerator * left.denominator;
  const int64_t common = left.denominator * right.denominator;
  switch (operation) {
    case Operation::cast:
      return left;
    case Operation::add:
      return Fraction{first + second, common};
    case Operation::subtract:
      return Fraction{first - second, common};
    case Operation::multiply:
      return Fraction{left.numerator * right.numerator, common};
    case Operation::divide:
      if (!second.constant() || second.offset() <= 0) return std::nullopt;
      return Fraction{first, second.offset()};
    default:
      return std::nullopt;
  }
}

std::optional<Fraction> fraction_of(double number) {
  for (int64_t denominator = 1; denominator <= kLargestDenominator; denominator *= 2) {
    const double scaled = number * static_cast<double>(denominator);
    if (std::abs(scaled) < 0x1p24 && scaled == std::floor(scaled)) {
      return Fraction{static_cast<int64_t>(scaled), denominator};
    }
  }
  return std::nullopt;
}

/// Reads one element back from the graph. `steps` collects the floats on the way.
std::optional<Fraction> recover(const graph::Graph& graph, graph::NodeId id, int64_t position,
                                int depth, std::vector<Expr>& steps) {
  const graph::Node& node = graph[id];
  if (depth == 0 || !foldable_size(node.type.shape) || is_narrow_float(node.type.element)) {
    return std::nullopt;
  }
  if (const auto* constant = node.as<graph::Constant>()) {
    return fraction_of(constant->value.get(position).as_double());
  }
  if (const auto* index = node.as<graph::Index>()) {
    if (!index->value.has_variables()) return Fraction{index->value};
  }
  if (const auto* view = node.as<graph::View>()) {
    const auto origin = trace(
        node.type.shape, view->map, position,
        [&](int source) -> const Shape& { return graph[node.inputs[source]].type.shape; },
        [](int, int64_t) { return std::nullopt; });
    if (!origin) return std::nullopt;
    return recover(graph, node.inputs[origin->source], origin->position, depth - 1, steps);
  }
  const auto* map = node.as<graph::Map>();
  if (map == nullptr || !is_float(node.type.element) || node.inputs.size() > 2) return std::nullopt;
  std::vector<Fraction> operands;
  for (const graph::NodeId input : node.inputs) {
    const auto operand = recover(graph, input, position, depth - 1, steps);
    if (!operand || operand->denominator > kLargestDenominator * kLargestDenominator) return {};
    operands.push_back(*operand);
  }
  auto result = combine(map->operation, operands.front(), operands.back());
  if (result) steps.push_back(result->numerator);
  return result;
}

bool has_only_small_factors(const Expr& step) {
  constexpr int64_t kLargestFactor = 16;
  return std::ranges::all_of(
      step.terms(), [](const Term& term) { return std::abs(term.coefficient) <= kLargestFactor; });
}

}  // namespace

Value fold_map(Operation operation, const graph::TensorType& result,
               const std::vector<Value>& operands) {
  const auto count = foldable_size(result.shape);
  const auto sizes = fixed_sizes(result.shape);
  if (!count || !sizes || !std::ranges::all_of(operands, &Value::is_known)) return {};
  Builder& builder = operands[0].builder();
  const auto place = [&](const Value& operand, int64_t position) {
    return broadcast_position(operand.shape(), result.shape, position);
  };
  if (std::ranges::all_of(operands, is_constant)) {
    Tensor folded = Tensor::zeros(result.element, *sizes);
    std::vector<Literal> literals;
    for (int64_t position = 0; position < *count; ++position) {
      literals.clear();
      for (const Value& operand : operands) {
        literals.push_back(operand.constant()->get(place(operand, position)));
      }
      folded.set(position, apply_to_literals(operation, result.element, literals));
    }
    return {builder, std::move(folded)};
  }

  if (!holds_expressions(result.element) || !holds_expressions(operands.back().element()))
    return {};
  std::vector<Expr> contents;
  for (int64_t position = 0; position < *count; ++position) {
    std::vector<Expr> expressions;
    std::vector<Literal> literals;
    for (const Value& operand : operands) {
      const Expr& next = expressions.emplace_back(operand.content(place(operand, position)));
      if (next.constant()) {
        literals.push_back(Literal::from_integer(operand.element(), next.offset()));
      }
    }
    const std::optional<Expr> element =
        literals.size() == operands.size()
            ? apply_to_literals(operation, result.element, literals).as_integer()
            : apply_to_expressions(operation, result.element, expressions);
    constexpr int64_t kLargestComplexity = 256;
    if (!element || element->complexity() > kLargestComplexity) return {};
    if (result.element == ElementType::int32 && !element->constant()) {
      builder.require(std::numeric_limits<int32_t>::max() - magnitude(*element),
                      fmt::format("{} does not fit in int32", to_string(*element)));
    }
    contents.push_back(*element);
  }
  return {builder, result, std::move(contents)};
}

Value fold_view(const Shape& shape, const IndexMap& map, const std::vector<Value>& inputs) {
  const auto count = foldable_size(shape);
  const auto sizes = fixed_sizes(shape);
  if (!count || !sizes || !std::ranges::all_of(inputs, &Value::is_known)) return {};
  const Value& first = inputs[map[0].source];
  // A float constant that is repeated is better left as a view of the original.
  if (is_float(first.element()) && inputs.size() == 1 && first.constant()->size() < *count) {
    return {};
  }
  const bool is_fixed = std::ranges::all_of(inputs, is_constant);
  if (!is_fixed && !holds_expressions(first.element())) return {};

  Tensor folded = Tensor::zeros(first.element(), *sizes);
  std::vector<Expr> contents;
  for (int64_t position = 0; position < *count; ++position) {
    const auto origin = trace(
        shape, map, position, [&](int source) -> const Shape& { return inputs[source].shape(); },
        [&](int table, int64_t entry) { return inputs[table].content(entry); });
    if (!origin) return {};
    const Value& source = inputs[origin->source];
    if (is_fixed) {
      folded.set(position, source.constant()->get(origin->position));
    } else {
      contents.push_back(source.content(origin->position));
    }
  }
  if (is_fixed) return {first.builder(), std::move(folded)};
  return {first.builder(), {first.element(), shape}, std::move(contents)};
}

Value fold_reduce(Operation operation, const Value& input, int count) {
  if (!input.is_known() || !holds_expressions(input.element())) return {};
  const int64_t total = foldable_size(input.shape()).value_or(0);
  if (total == 0) return {};
  const graph::TensorType type{input.element(), part(input.shape(), 0, input.rank() - count)};
  const int64_t run = total / element_count(type.shape).offset();
  Value result;
  for (int64_t step = 0; step < run; ++step) {
    std::vector<Expr> contents;
    for (int64_t position = step; position < total; position += run) {
      contents.push_back(input.content(position));
    }
    const Value next(input.builder(), type, std::move(contents));
    result = step == 0 ? next : fold_map(operation, type, {result, next});
    if (!result) break;
  }
  return result;
}

Value fold_truncation(const Value& input, ElementType type) {
  const auto count = foldable_size(input.shape());
  if (!count || type != ElementType::int64 || input.is_known()) return {};
  Builder& builder = input.builder();
  if (const auto constant = evaluate(input)) {
    return fold_map(Operation::cast, {type, input.shape()}, {Value(builder, *constant)});
  }
  constexpr int kDeepest = 12;
  std::vector<Expr> contents;
  std::vector<Expr> steps;
  for (int64_t position = 0; position < *count; ++position) {
    const auto fraction = recover(builder.graph(), input.node(), position, kDeepest, steps);
    if (!fraction) return {};
    contents.push_back(truncating_quotient(fraction->numerator, fraction->denominator));
  }
  // Beyond 2^24 the model's own arithmetic rounds, and its sizes are off. With a factor such as a
  // sampling rate that happens at ordinary lengths, so a run has to do that arithmetic.
  if (!std::ranges::all_of(steps, has_only_small_factors)) return {};
  for (const Expr& step : steps) {
    builder.require((1 << 24) - magnitude(step),
                    fmt::format("the size {} is too large to compute in floats", to_string(step)));
  }
  return {builder, {type, input.shape()}, std::move(contents)};
}

}  // namespace sessile::ops
