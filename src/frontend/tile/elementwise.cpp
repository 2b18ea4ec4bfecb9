// Tile's expressions, with the functions that take whole tensors.

#include "ops/elementwise.h"

#include <algorithm>
#include <cmath>

#include "frontend/tile/random.h"
#include "frontend/tile/scope.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::tile {
namespace {

using namespace ops;

class Call {
 public:
  Call(const Expression& expression, const Scope& scope) : expression_(expression), scope_(scope) {}

  std::string_view name() const { return expression_.token.text; }
  size_t count() const { return expression_.operands.size(); }
  void expect(size_t expected) const { expect_count(name(), expected, count()); }
  Operand operand(size_t position) const { return evaluate_elementwise(at(position), scope_); }
  Value tensor(size_t position) const { return settled(operand(position)); }
  int64_t size(size_t position) const { return evaluate_size(at(position), scope_); }

 private:
  const Expression& at(size_t position) const {
    if (position >= count()) expect(position + 1);
    return expression_.operands[position];
  }

  const Expression& expression_;
  const Scope& scope_;
};

Value convert(const Call& call) {
  call.expect(2);
  const auto type = type_named(fmt::format("{}{}", call.name().substr(3), call.size(1)));
  if (!type) fail("{} has no type of {} bits", call.name(), call.size(1));
  return cast(call.operand(0).value, *type);
}

/// Tile clamps an index that is out of range.
Value clamped(const Value& indices, const Value& data) {
  if (!is_integer(indices.element())) fail("expected integer indices, found {}", describe(indices));
  if (data.rank() == 0) fail("expected a tensor with at least one axis, found {}", describe(data));
  return maximum(
      minimum(cast(indices, ElementType::int64), index_scalar(data.builder(), data.size(0) - 1)),
      0.0);
}

Value scatter(const Call& call) {
  call.expect(3);
  const Value updates = call.tensor(0);
  const Value like = call.tensor(2);
  const Value indices = clamped(call.tensor(1), like);
  const Value wide = widen(updates);
  const Value zeros = broadcast_to(scalar_like(wide, 0),
                                   join({like.size(0)}, part(updates.shape(), indices.rank())));
  return cast(scatter_points(zeros, unsqueeze(indices, {indices.rank()}), wide, Operation::add),
              updates.element());
}

/// All arguments but the first.
Shape shape_in(const Call& call) {
  Shape shape;
  for (size_t position = 1; position < call.count(); ++position)
    shape.emplace_back(call.size(position));
  check_limits(shape);
  return shape;
}

Value reshaped(const Call& call) {
  const Value input = call.tensor(0);
  const Shape shape = shape_in(call);
  if (element_count(shape) != element_count(input.shape()))
    fail("cannot reshape {} to {}", describe(input), to_string(shape));
  return reshape(input, shape);
}

Value positions(const Call& call) {
  call.expect(2);
  const Value like = call.tensor(0);
  const Expr position = axis_variables(like.shape())[normalize_axis(call.size(1), like.rank())];
  return cast(index_tensor(like.builder(), like.shape(), position), ElementType::int32);
}

/// Along the rows of a matrix of the given sizes, or along the last axis if none are given.
Value normalized(const Call& call) {
  if (call.count() != 1) call.expect(3);
  const Value input = call.tensor(0);
  expect_float(input);
  if (call.count() == 3 && input.shape() != Shape{call.size(1), call.size(2)})
    fail("expected a matrix of {} by {}, found {}", call.size(1), call.size(2), describe(input));
  const std::vector<int> axes = {normalize_axis(-1, input.rank())};
  return call.name() == "builtin_softmax" ? softmax(input, axes) : log_softmax(input, axes);
}

/// The third argument is PlaidML's scale for its own gradient, and has no part in the true one.
Value binary_cross_entropy(const Call& call) {
  if (call.count() != 2) call.expect(3);
  if (call.count() == 3) call.operand(2);
  const std::vector<Value> given = promote({call.operand(0), call.operand(1)});
  expect_float(given[0]);
  const Value chance = widen(given[0]);
  const Value truth = widen(given[1]);
  return cast(-(truth * logarithm(chance) + (1.0 - truth) * logarithm_one_plus(-chance)),
              given[0].element());
}

Value reverse_gradient(const Call& call) {
  call.expect(2);
  const Value input = call.tensor(0);
  expect_float(input);
  // No gradient passes through integers.
  const auto held = [](const Value& value) {
    const bool is_long = value.element() == ElementType::float64;
    return bit_cast(bit_cast(value, is_long ? ElementType::int64 : ElementType::int32),
                    value.element());
  };
  const Value x = widen(input);
  const Value factor = broadcast_to(held(cast(call.operand(1).value, x.element())), x.shape());
  const Value zero = select(less(absolute(x), HUGE_VAL), x - held(x), 0.0);
  return cast(held(x) - factor * zero, input.element());
}

Value part_of_step(const Call& call) {
  call.expect(1);
  const Operand step = call.operand(0);
  if (!step.next_state) fail("{} takes the result of prng_step", call.name());
  return call.name() == "prng_state" ? step.next_state : step.value;
}

Value call_on_tensors(const Call& call) {
  const std::string_view name = call.name();
  if (name == "as_float" || name == "as_int" || name == "as_uint") return convert(call);
  if (name == "builtin_softmax" || name == "builtin_logsoftmax") return normalized(call);
  if (name == "builtin_binary_crossentropy") return binary_cross_entropy(call);
  if (name == "reverse_grad") return reverse_gradient(call);
  if (name == "prng_state" || name == "prng_value") return part_of_step(call);
  if (name == "as_bool") {
    if (call.count() != 2) call.expect(1);
    return cast(call.operand(0).value, ElementType::boolean);
  }
  if (name == "scatter") return scatter(call);
  if (name == "reshape") return reshaped(call);
  if (name == "index") return positions(call);
  if (name == "gather") {
    call.expect(2);
    const Value data = call.tensor(0);
    return gather(data, clamped(call.tensor(1), data), 0);
  }
  if (name != "shape") return {};
  call.expect(1);
  const Value input = call.tensor(0);
  return cast(index_list(input.builder(), input.shape()), ElementType::int32);
}

Operand evaluate_call(std::string_view name, const std::vector<Operand>& operands) {
  static const std::map<std::string_view, std::string_view> kOperators = {
      {"cond", "?"},    {"add", "+"},     {"sub", "-"},       {"mul", "*"},       {"div", "/"},
      {"neg", "-"},     {"mod", "%"},     {"cmp_eq", "=="},   {"cmp_ne", "!="},   {"cmp_lt", "<"},
      {"cmp_gt", ">"},  {"cmp_le", "<="}, {"cmp_ge", ">="},   {"bit_and", "&"},   {"bit_or", "|"},
      {"bit_xor", "^"}, {"bit_not", "~"}, {"bit_left", "<<"}, {"bit_right", ">>"}};
  if (const auto found = kOperators.find(name); found != kOperators.end()) {
    expect_count(name,
                 name == "cond"                       ? 3
                 : name == "neg" || name == "bit_not" ? 1
                                                      : 2,
                 operands.size());
    return apply_operator(found->second, operands, Function::Language::tile);
  }
  if (name == "recip") {
    expect_count(name, 1, operands.size());
    const Value one =
        scalar(operands[0].value.builder(), Literal::from_double(ElementType::float64, 1));
    return apply_operator("/", {{one, true}, operands[0]}, Function::Language::tile);
  }
  if (name != "ident" && !name.starts_with("assert_")) return apply_function(name, operands);
  expect_count(name, 1, operands.size());
  if (name != "ident" && as_integer(operands[0]).value_or(0) == 0) fail("{} does not hold", name);
  return operands[0];
}

}  // namespace

Operand evaluate_elementwise(const Expression& expression, const Scope& scope) {
  const Token& token = expression.token;
  if (expression.kind == Expression::Kind::number) return literal(scope.builder(), token);
  if (expression.kind == Expression::Kind::name) return scope.find(token);
  if (token.kind == Token::Kind::number)
    fail_at(expression.operands[1].token, "expected an operator before this name");
  return located(token, [&]() -> Operand {
    const bool is_call = expression.kind == Expression::Kind::call;
    if (const Call call(expression, scope); is_call && call.name() == "prng_step")
      return draw_uniform(call.tensor(0), shape_in(call));
    if (const Value result = is_call ? call_on_tensors({expression, scope}) : Value())
      return {result};
    std::vector<Operand> operands;
    for (const Expression& operand : expression.operands)
      operands.push_back(evaluate_elementwise(operand, scope));
    return is_call ? evaluate_call(token.text, operands)
                   : apply_operator(token.text, operands, Function::Language::tile);
  });
}

int64_t evaluate_size(const Expression& expression, const Scope& scope) {
  const Operand operand = evaluate_elementwise(expression, scope);
  const auto size = as_integer(operand);
  if (!size) {
    fail_at(expression.token, "expected a whole number that follows from sizes, found {}",
            describe(settled(operand)));
  }
  if (*size > kLargestTensorElements || *size < -kLargestTensorElements)
    fail_at(expression.token, "{} is beyond the limit of {}", *size, kLargestTensorElements);
  return *size;
}

}  // namespace sessile::tile
