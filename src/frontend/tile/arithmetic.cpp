#include "frontend/tile/arithmetic.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <map>
#include <numbers>
#include <utility>

#include "ops/elementwise.h"
#include "ops/trigonometry.h"

namespace sessile::tile {
namespace {

using namespace ops;
using Values = std::vector<Value>;
using enum ElementType;

ElementType integer_type(bool is_signed, int bytes) {
  const auto first = static_cast<int>(is_signed ? int8 : uint8);
  return static_cast<ElementType>(first + std::countr_zero(static_cast<unsigned>(bytes)));
}

ElementType common_type(ElementType left, ElementType right) {
  if (left == right || right == boolean) return left;
  if (left == boolean) return right;
  if (is_float(left) != is_float(right)) return is_float(left) ? left : right;
  if (is_float(left)) return std::max({left, right, float32});
  return integer_type(is_signed_integer(left) || is_signed_integer(right),
                      std::max(size_of(left), size_of(right)));
}

ElementType with_weak(ElementType type, const Operand& weak) {
  if (is_float(type)) return type;
  const bool stays_unsigned = is_unsigned_integer(type) && size_of(type) >= 4 &&
                              as_integer(weak).value_or(-1) >= 0 &&
                              (type == uint64 || as_integer(weak) <= UINT32_MAX);
  return stays_unsigned ? type : common_type(type, settled(weak).element());
}

bool are_weak(const std::vector<Operand>& operands) {
  return std::ranges::all_of(operands, &Operand::is_weak);
}

Value truth_of(const Value& value) {
  return value.element() == boolean ? value : ~equal(value, 0.0);
}

Values numbers_of(const std::vector<Operand>& operands) {
  Values values = promote(operands);
  for (Value& value : values) {
    if (value.element() == boolean) value = cast(value, are_weak(operands) ? int64 : int32);
  }
  return values;
}

Value compare(std::string_view sign, const Values& x) {
  if (sign == "==") return equal(x[0], x[1]);
  if (sign == "!=") return ~equal(x[0], x[1]);
  return map(sign.size() == 1 ? Operation::less : Operation::less_or_equal,
             sign[0] == '<' ? x : Values{x[1], x[0]});
}

Value compute(std::string_view sign, const std::vector<Operand>& operands, bool floors) {
  static const std::map<std::string_view, Operation> kBitwise = {{"&", Operation::bitwise_and},
                                                                 {"|", Operation::bitwise_or},
                                                                 {"^", Operation::bitwise_xor},
                                                                 {"~", Operation::bitwise_not}};
  static const std::map<std::string_view, Operation> kNumeric = {
      {"+", Operation::add},      {"-", Operation::subtract},    {"*", Operation::multiply},
      {"/", Operation::divide},   {"<<", Operation::shift_left}, {">>", Operation::shift_right},
      {"%", Operation::remainder}};
  if (sign == "!") return ~truth_of(operands[0].value);
  if (sign == "&&") return truth_of(operands[0].value) & truth_of(operands[1].value);
  if (sign == "||") return truth_of(operands[0].value) | truth_of(operands[1].value);
  if (kBitwise.contains(sign)) return map(kBitwise.at(sign), promote(operands));
  const Values x = numbers_of(operands);
  if (x.size() == 1) return -x[0];
  if (!kNumeric.contains(sign)) return compare(sign, x);
  const bool divides = sign == "/" || sign == "%";
  if (divides && is_integer(x[0].element()) && as_integer(operands[1]) == 0)
    fail("division by zero");
  if (floors && sign == "%") return floor_remainder(x[0], x[1]);
  if (floors && sign == "/" && is_integer(x[0].element()))
    return (x[0] - floor_remainder(x[0], x[1])) / x[1];
  return map(kNumeric.at(sign), x);
}

Value is_negative(const Value& x) {
  return less(bit_cast(x, x.element() == float32 ? int32 : int64), 0.0);
}

Value with_sign_of(const Value& size, const Value& x) {
  return select(is_negative(x), -size, size);
}

Value truncated(const Value& x) { return with_sign_of(floor(absolute(x)), x); }

/// Ties go away from zero, as in C.
Value rounded(const Value& x) {
  const Value whole = floor(absolute(x));
  return with_sign_of(select(less(absolute(x) - whole, 0.5), whole, whole + 1.0), x);
}

Value angle_of(const Value& y, const Value& x) {
  const Value is_steep = less(absolute(x), absolute(y));
  const Value ratio = select(is_steep, x, y) / select(is_steep, y, x);
  // Two zeros or two infinities give NaN.
  const Value limit =
      with_sign_of(cast(~equal(x, 0.0), x.element()),
                   with_sign_of(absolute(y), y) * with_sign_of(scalar_like(x, 1), x));
  const Value base =
      arc_tangent(select(equal(absolute(x), absolute(y)) & ~equal(ratio, ratio), limit, ratio));
  const Value turn = with_sign_of(scalar_like(x, std::numbers::pi), y);
  return select(is_steep, turn * 0.5 - base, select(is_negative(x), base + turn, base));
}

Value length_of(const Value& x, const Value& y) {
  if (x.element() == float32) return cast(length_of(cast(x, float64), cast(y, float64)), float32);
  return square_root(x * x + y * y);
}

struct Formula {
  size_t count = 1;
  Value (*compute)(const Values&) = nullptr;
  bool takes_integers = false;
};

template <Value (*kFunction)(const Value&)>
constexpr Formula kOfOne{1, [](const Values& x) { return kFunction(x[0]); }};
template <Operation kOperation>
constexpr Formula kPrimitive{1, [](const Values& x) { return map(kOperation, x); }};

const std::map<std::string_view, Formula>& formulas() {
  using X = const Values&;
  // The slopes of abs, min and max at a tie are those of one side, as PlaidML defines them.
  static const std::map<std::string_view, Formula> kFormulas = {
      {"abs", {1, [](X x) { return select(less(x[0], 0.0), -x[0], x[0]); }, true}},
      {"acos", kOfOne<arc_cosine>},
      {"acosh", kOfOne<inverse_hyperbolic_cosine>},
      {"asin", kOfOne<arc_sine>},
      {"asinh", kOfOne<inverse_hyperbolic_sine>},
      {"atan", kOfOne<arc_tangent>},
      {"atan2", {2, [](X x) { return angle_of(x[0], x[1]); }}},
      {"atanh", kOfOne<inverse_hyperbolic_tangent>},
      {"cbrt",
       {1,
        [](X x) { return with_sign_of(power(absolute(x[0]), scalar_like(x[0], 1.0 / 3)), x[0]); }}},
      {"ceil", kPrimitive<Operation::ceiling>},
      {"copysign", {2, [](X x) { return with_sign_of(absolute(x[0]), x[1]); }}},
      {"cos", kPrimitive<Operation::cosine>},
      {"cosh", kOfOne<hyperbolic_cosine>},
      {"erf", kPrimitive<Operation::error_function>},
      {"exp", kOfOne<exponential>},
      {"exp10", {1, [](X x) { return power(scalar_like(x[0], 10), x[0]); }}},
      {"exp2", {1, [](X x) { return power(scalar_like(x[0], 2), x[0]); }}},
      {"expm1", kOfOne<exponential_minus_one>},
      {"fabs", kOfOne<absolute>},
      {"fdim", {2, [](X x) { return maximum(x[0] - x[1], 0.0); }}},
      {"floor", kOfOne<floor>},
      {"fma", {3, [](X x) { return map(Operation::multiply_add, x); }}},
      {"fmax", {2, [](X x) { return select(less(x[1], x[0]) | ~equal(x[1], x[1]), x[0], x[1]); }}},
      {"fmin", {2, [](X x) { return select(less(x[0], x[1]) | ~equal(x[1], x[1]), x[0], x[1]); }}},
      {"fmod", {2, [](X x) { return map(Operation::remainder, x); }}},
      {"hypot", {2, [](X x) { return length_of(x[0], x[1]); }}},
      {"log", kOfOne<logarithm>},
      {"log10", {1, [](X x) { return logarithm(x[0]) / std::numbers::ln10; }}},
      {"log1p", kOfOne<logarithm_one_plus>},
      {"log2", {1, [](X x) { return logarithm(x[0]) / std::numbers::ln2; }}},
      {"max", {2, [](X x) { return select(less(x[0], x[1]), x[1], x[0]); }, true}},
      {"min", {2, [](X x) { return select(less(x[0], x[1]), x[0], x[1]); }, true}},
      {"pow", {2, [](X x) { return power(x[0], x[1]); }}},
      {"relu", {1, [](X x) { return maximum(x[0], 0.0); }}},
      {"round", kOfOne<rounded>},
      {"rsqrt", {1, [](X x) { return 1.0 / square_root(x[0]); }}},
      {"sigmoid", kOfOne<sigmoid>},
      {"sin", kPrimitive<Operation::sine>},
      {"sinh", kOfOne<hyperbolic_sine>},
      {"sqrt", kOfOne<square_root>},
      {"tan", kOfOne<tangent>},
      {"tanh", kOfOne<hyperbolic_tangent>},
      {"trunc", kOfOne<truncated>},
  };
  return kFormulas;
}

/// Known scalars stay known, so that they can be sizes and exponents.
Operand result_of(const Value& value, bool is_weak) {
  const auto constant = is_weak ? evaluate(value) : std::nullopt;
  return constant ? Operand{Value(value.builder(), *constant), true} : Operand{value};
}

}  // namespace

Operand weak_integer(Builder& builder, int64_t value) {
  return {scalar(builder, Literal::from_integer(int64, value)), true};
}

Operand literal(Builder& builder, const Token& number) {
  const std::string_view text = number.text;
  const auto read = [&](auto value) {
    if (std::from_chars(text.begin(), text.end(), value).ec != std::errc())
      fail_at(number, "this number is out of range");
    return value;
  };
  if (text.find_first_of(".eE") == std::string_view::npos)
    return weak_integer(builder, read(int64_t{}));
  return {scalar(builder, Literal::from_double(float64, read(double{}))), true};
}

Value settled(const Operand& operand) {
  if (!operand.is_weak || operand.value.element() == boolean) return operand.value;
  const auto integer = as_integer(operand);
  if (!integer) return cast(operand.value, float32);
  return cast(operand.value, std::in_range<int32_t>(*integer) ? int32 : int64);
}

std::optional<int64_t> as_integer(const Operand& operand) {
  if (!operand.is_weak || is_float(operand.value.element())) return std::nullopt;
  return operand.value.content(0).constant();
}

std::vector<Value> promote(const std::vector<Operand>& operands) {
  const bool is_weak = are_weak(operands);
  ElementType type = boolean;
  for (const Operand& operand : operands) {
    if (is_weak || !operand.is_weak) type = common_type(type, operand.value.element());
  }
  for (const Operand& operand : operands) {
    if (!is_weak && operand.is_weak) type = with_weak(type, operand);
  }
  Values values;
  for (const Operand& operand : operands) values.push_back(cast(operand.value, type));
  return values;
}

Operand apply_operator(std::string_view sign, const std::vector<Operand>& operands,
                       Function::Language language) {
  if (sign != "?") {
    return result_of(compute(sign, operands, language == Function::Language::comprehensions),
                     are_weak(operands));
  }
  std::vector<Operand> sides = {operands[1], operands[2]};
  // Between two literals, only the condition can tell the precision.
  if (!operands[0].is_weak && are_weak(sides)) {
    for (Operand& side : sides) side = {settled(side)};
  }
  const Values x = promote(sides);
  return result_of(select(truth_of(operands[0].value), x[0], x[1]), are_weak(operands));
}

Operand apply_function(std::string_view name, const std::vector<Operand>& operands) {
  const auto found = formulas().find(name);
  if (found == formulas().end())
    fail("\"{}\" is not a tensor or a function that Sessile has", name);
  const Formula& formula = found->second;
  expect_count(name, formula.count, operands.size());
  Values x = numbers_of(operands);
  ElementType type = x[0].element();
  if (!is_float(type) && !formula.takes_integers) type = are_weak(operands) ? float64 : float32;
  for (Value& value : x) value = widen(cast(value, type));
  return result_of(cast(formula.compute(x), type), are_weak(operands));
}

void expect_count(std::string_view function, size_t expected, size_t found) {
  if (found != expected) fail("expected {} arguments of {}, found {}", expected, function, found);
}

Operation reduction_for(std::string_view aggregation, ElementType type) {
  if (aggregation == "+") return Operation::add;
  if (type == boolean) return aggregation == ">" ? Operation::bitwise_or : Operation::bitwise_and;
  if (aggregation == "*") return Operation::multiply;
  return aggregation == ">" ? Operation::maximum : Operation::minimum;
}

}  // namespace sessile::tile
