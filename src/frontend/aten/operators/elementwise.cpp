#include "ops/elementwise.h"

#include <limits>

#include "frontend/aten/registry.h"
#include "ops/bits.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/special.h"
#include "ops/trigonometry.h"

namespace sessile::aten {
namespace {

using namespace ops;
using Unary = Value (*)(const Value&);
using Binary = std::function<Value(const Value&, const Value&)>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Value arithmetic(Operation operation, const Value& left, const Value& right) {
  return map(left.element() == ElementType::boolean ? on_booleans(operation) : operation,
             {left, right});
}

Value truncate(const Value& x) {
  return is_float(x.element()) ? copy_sign(floor(absolute(x)), x) : x;
}

/// Booleans as integers, for what is not defined on them.
Value counted(const Value& x) {
  return x.element() == ElementType::boolean ? cast(x, ElementType::uint8) : x;
}

/// As Python's `//`, which agrees with the remainder where rounding the quotient would not.
Value floor_divide(const Value& left, const Value& divisor) {
  const Value right = checked_divisor(divisor, left);
  const Value rest = map(Operation::remainder, {left, right});
  const Value overshoots = ~equal(rest, 0.0) & ~equal(less(rest, 0.0), less(right, 0.0));
  if (!is_float(left.element())) return left / right - cast(overshoots, left.element());
  const Value whole = round((left - rest) / right - cast(overshoots, left.element()));
  return select(equal(right, 0.0), left / right, whole);
}

Value divide(Call& call) {
  const Value left = call.operand("self");
  const Value right = call.operand("other");
  if (!call.has("rounding_mode")) return left / right;
  if (call.text("rounding_mode") == "floor") return floor_divide(left, right);
  return truncate(cast(left / checked_divisor(right, left), call.element()));
}

Value scaled(Call& call, std::string_view name) {
  const Value operand = call.operand(name);
  return call.known_number("alpha") == 1
             ? operand
             : arithmetic(Operation::multiply, operand, call.operand("alpha"));
}

/// A number beyond the range of an integer type bounds nothing on its own side.
Value bound(Call& call, std::string_view name, Operation side) {
  const ElementType type = call.element();
  if (call.is_tensor(name)) return call.operand(name);
  if (!is_integer(type) || size_of(type) == 8) {
    call.expect_to_fit(name);
    return call.operand(name);
  }
  const Value end = cast(scalar(call.builder(), identity_of(side, type)), ElementType::int64);
  const double limit = identity_of(side, type).as_double();
  if (const auto known = call.known_number(name);
      known && (*known > limit) == (side == Operation::maximum))
    call.expect_to_fit(name);
  return cast(map(side, {call.operand(name, ElementType::int64), end}), type);
}

Value clamped(Call& call, std::string_view lowest, std::string_view highest) {
  Value result = call.operand("self");
  if (call.has(lowest)) result = maximum(result, bound(call, lowest, Operation::maximum));
  if (call.has(highest)) result = minimum(result, bound(call, highest, Operation::minimum));
  return result;
}

Value hard_sigmoid(const Value& x) { return clamp(x * (1.0 / 6) + 0.5, 0, 1); }

void add_unary(Registry& registry) {
  for (const auto& [name, operation] :
       std::map<std::string_view, Operation>{{"bitwise_not", Operation::bitwise_not},
                                             {"cos", Operation::cosine},
                                             {"erf", Operation::error_function},
                                             {"neg", Operation::negate},
                                             {"sin", Operation::sine}}) {
    registry.add(name,
                 [known = operation](Call& call) { return map(known, {call.operand("self")}); });
  }
  for (const auto& [name, formula] : std::map<std::string_view, Unary>{
           {"abs", absolute},
           {"acos", arc_cosine},
           {"acosh", inverse_hyperbolic_cosine},
           {"asin", arc_sine},
           {"asinh", inverse_hyperbolic_sine},
           {"atan", arc_tangent},
           {"atanh", inverse_hyperbolic_tangent},
           {"cosh", hyperbolic_cosine},
           {"digamma", digamma},
           {"erfc", complementary_error},
           {"erfinv", inverse_error},
           {"exp", exponential},
           {"expm1", exponential_minus_one},
           {"hardsigmoid", hard_sigmoid},
           {"lgamma", log_gamma},
           {"log", logarithm},
           {"log1p", logarithm_one_plus},
           {"sigmoid", sigmoid},
           {"sinh", hyperbolic_sine},
           {"sqrt", square_root},
           {"tan", tangent},
           {"tanh", hyperbolic_tangent},
           {"trunc", truncate},
           {"ceil",
            [](const Value& x) {
              return is_float(x.element()) ? map(Operation::ceiling, {x}) : x;
            }},
           {"floor", [](const Value& x) { return is_float(x.element()) ? floor(x) : x; }},
           {"round", [](const Value& x) { return is_float(x.element()) ? round(x) : x; }},
           {"exp2", [](const Value& x) { return power(scalar_like(x, 2), x); }},
           {"log2", [](const Value& x) { return logarithm_to(2, x); }},
           {"log10", [](const Value& x) { return logarithm_to(10, x); }},
           {"reciprocal", [](const Value& x) { return 1.0 / x; }},
           {"rsqrt", [](const Value& x) { return 1.0 / square_root(x); }},
           {"relu", [](const Value& x) { return maximum(x, 0.0); }},
           {"silu", [](const Value& x) { return x * sigmoid(x); }},
           {"hardswish", [](const Value& x) { return x * hard_sigmoid(x); }},
           {"sign", [](const Value& x) { return select(equal(x, x), sign(counted(x)), 0.0); }}}) {
    registry.add(name, [known = formula](Call& call) { return known(call.operand("self")); });
  }
  for (const auto& [name, test] : std::map<std::string_view, Unary>{
           {"isnan", [](const Value& x) { return ~equal(x, x); }},
           {"isinf",
            [](const Value& x) {
              return is_float(x.element()) ? equal(absolute(x), kInfinity) : ~equal(x, x);
            }},
           {"logical_not", [](const Value& x) { return ~cast(x, ElementType::boolean); }},
           {"signbit", [](const Value& x) {
              return is_float(x.element()) ? sign_bit(x) : less(counted(x), 0.0);
            }}}) {
    registry.add(name, [known = test](Call& call) { return known(call.tensor()); });
  }
  registry.add("gelu", [](Call& call) {
    return gelu(call.operand("self"), call.text("approximate") == "tanh");
  });
  registry.add("hardtanh", [](Call& call) { return clamped(call, "min_val", "max_val"); });
  registry.add("clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor",
               [](Call& call) { return clamped(call, "min", "max"); });
}

void add_binary(Registry& registry) {
  const auto overloads = [](std::string_view name) {
    return fmt::format("{0}.Tensor {0}.Scalar", name);
  };
  const auto add = [&](std::string_view names, const Binary& formula) {
    registry.add(names, [formula](Call& call) {
      return formula(call.operand("self"), call.operand("other"));
    });
  };
  for (const auto& [names, operation] : std::map<std::string, Operation>{
           {overloads("mul"), Operation::multiply},
           {overloads("bitwise_and"), Operation::bitwise_and},
           {overloads("bitwise_or"), Operation::bitwise_or},
           {overloads("bitwise_xor"), Operation::bitwise_xor},
           {"maximum", Operation::maximum},
           {"minimum", Operation::minimum},
           {overloads("__lshift__") + " bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar",
            Operation::shift_left},
           {overloads("__rshift__") +
                " bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar",
            Operation::shift_right}}) {
    add(names, std::bind_front(arithmetic, operation));
  }
  add(overloads("fmod"), [](const Value& a, const Value& b) {
    return map(Operation::remainder, {a, checked_divisor(b, a)});
  });
  add(overloads("remainder") + " remainder.Scalar_Tensor",
      [](const Value& a, const Value& b) { return floor_remainder(a, checked_divisor(b, a)); });
  add(overloads("copysign"), copy_sign);
  add("floor_divide floor_divide.Scalar", floor_divide);
  add("atan2", angle);
  add("fmax", [](const Value& a, const Value& b) {
    return select(equal(b, b), select(equal(a, a), maximum(a, b), b), a);
  });
  add("fmin", [](const Value& a, const Value& b) {
    return select(equal(b, b), select(equal(a, a), minimum(a, b), b), a);
  });
  add("hypot", [](const Value& a, const Value& b) {
    const Value large = maximum(absolute(a), absolute(b));
    const Value ratio = select(~equal(large, 0.0), minimum(absolute(a), absolute(b)) / large, 0.0);
    return select(~equal(absolute(a), kInfinity) & ~equal(absolute(b), kInfinity),
                  large * square_root(ratio * ratio + 1.0), kInfinity);
  });
  registry.add("prims::fma", [](Call& call) {
    const std::vector operands = {call.operand("a"), call.operand("b"), call.operand("c")};
    return is_float(call.element()) ? map(Operation::multiply_add, operands)
                                    : operands[0] * operands[1] + operands[2];
  });
  registry.add("nextafter", [](Call& call) {
    return next_after(call.operand("self", call.element()), call.operand("other", call.element()));
  });
  registry.add(overloads("add"), [](Call& call) {
    return arithmetic(Operation::add, call.operand("self"), scaled(call, "other"));
  });
  registry.add(overloads("sub"),
               [](Call& call) { return call.operand("self") - scaled(call, "other"); });
  registry.add(overloads("rsub"),
               [](Call& call) { return call.operand("other") - scaled(call, "self"); });
  registry.add(overloads("div") + " true_divide.Tensor div.Tensor_mode div.Scalar_mode", divide);
  registry.add("pow.Tensor_Scalar pow.Scalar", [](Call& call) {
    if (!is_float(call.element()) && call.known_number("exponent").value_or(0) < 0)
      fail("integers have no negative powers");
    return power(counted(call.operand("self")), counted(call.operand("exponent")));
  });
  registry.add("pow.Tensor_Tensor", [](Call& call) {
    const Value base = call.operand("self");
    return is_float(base.element()) ? map(Operation::power, {base, call.operand("exponent")})
                                    : power(base, call.operand("exponent"));
  });
  for (const auto& [name, operation] :
       std::map<std::string_view, Operation>{{"logical_and", Operation::bitwise_and},
                                             {"logical_or", Operation::bitwise_or},
                                             {"logical_xor", Operation::bitwise_xor}}) {
    add(name, std::bind_front(arithmetic, operation));
  }
  for (const auto& [name, test] : std::map<std::string_view, Binary>{
           {"eq", [](const Value& a, const Value& b) { return equal(a, b); }},
           {"ne", [](const Value& a, const Value& b) { return ~equal(a, b); }},
           {"lt", [](const Value& a, const Value& b) { return less(a, b); }},
           {"gt", [](const Value& a, const Value& b) { return less(b, a); }},
           {"le", less_or_equal},
           {"ge", [](const Value& a, const Value& b) { return less_or_equal(b, a); }}}) {
    registry.add(overloads(name), [known = test](Call& call) {
      const ElementType type = call.promoted("self", "other");
      return known(counted(call.operand("self", type)), counted(call.operand("other", type)));
    });
  }
}

Value filled(Call& call, const Value& element) {
  call.ignore({"self", "size", "stride", "physical_layout"});
  return broadcast_to(element, call.shape());
}

Value count_up(Call& call) {
  call.ignore({"end"});
  const Value positions = positions_along(call.builder(), call.shape()[0]);
  if (!call.has("start")) return positions;
  const ElementType type = is_float(call.element()) ? ElementType::float64 : ElementType::int64;
  const Value start = call.operand("start", type);
  const Value step = call.has("step") ? call.operand("step", type) : scalar_like(start, 1);
  if (is_float(type) || !start.is_known() || !step.is_known())
    return start + cast(positions, type) * step;
  return index_tensor(call.builder(), call.shape(),
                      start.content(0) + Expr::variable(0, call.shape()[0]) * step.content(0));
}

void add_generators(Registry& registry) {
  const auto constant = [](double value) {
    return [value](Call& call) {
      return filled(call, scalar(call.builder(), Literal::from_double(call.element(), value)));
    };
  };
  registry.add(
      "empty.memory_format empty_strided empty_permuted empty_like new_empty new_empty_strided "
      "zeros zeros_like new_zeros",
      constant(0));
  registry.add("ones ones_like new_ones", constant(1));
  registry.add("full full_like new_full",
               [](Call& call) { return filled(call, call.filling("fill_value")); });
  registry.add("fill.Scalar fill.Tensor",
               [](Call& call) { return filled(call, call.filling("value")); });
  registry.add("copy",
               [](Call& call) { return filled(call, call.operand("src", call.element())); });
  registry.add("scalar_tensor", [](Call& call) { return call.filling("s"); });
  registry.add("arange arange.start arange.start_step", count_up);
}

}  // namespace

void add_elementwise(Registry& registry) {
  add_unary(registry);
  add_binary(registry);
  add_generators(registry);
  registry.add("where.self", [](Call& call) {
    return select(call.operand("condition", ElementType::boolean),
                  call.operand("self", call.element()), call.operand("other", call.element()));
  });
  registry.add("masked_fill.Scalar masked_fill.Tensor", [](Call& call) {
    return select(call.operand("mask", ElementType::boolean), call.filling("value"), call.tensor());
  });
  registry.add("_to_copy", [](Call& call) {
    const Value input = call.tensor();
    // PyTorch goes through a wider integer, so that -1.0 becomes 255 and not 0.
    const bool wraps =
        is_float(input.element()) && is_integer(call.element()) && size_of(call.element()) < 4;
    return wraps ? cast(input, ElementType::int32) : input;
  });
  registry.add("prims::convert_element_type", [](Call& call) { return call.tensor("a"); });
}

}  // namespace sessile::aten
