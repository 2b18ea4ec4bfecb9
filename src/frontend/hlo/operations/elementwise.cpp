#include "ops/elementwise.h"

#include <cmath>
#include <limits>

#include "frontend/hlo/registry.h"
#include "ops/bits.h"
#include "ops/movement.h"
#include "ops/special.h"
#include "ops/trigonometry.h"

namespace sessile::hlo {
namespace {

using namespace ops;

using Binary = std::function<Value(const Value&, const Value&)>;

constexpr auto kElementwise = Registry::Kind::elementwise;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// An operand in the shape of another. `may_be_scalar` is for those that the operation broadcasts.
Value fitted(Call& call, int position, int model, bool may_be_scalar = false) {
  Value input = call.input(position);
  if (call.is_on_elements() || (may_be_scalar && input.rank() == 0)) return input;
  return conform(input, call.input(model).shape(), fmt::format("operand {}", position));
}

void expect_same_type(const Value& left, const Value& right) {
  if (left.element() != right.element())
    fail("expected operands of one type, found {} and {}", describe(left), describe(right));
}

bool is_everywhere(const Value& value, const Literal& element) {
  return uniform_element(value) == element;
}

Value arithmetic(Operation operation, const Value& left, const Value& right) {
  if (left.element() == ElementType::boolean) operation = on_booleans(operation);
  // JAX's reductions end in a maximum with minus infinity, which would hide a softmax.
  if (operation == Operation::maximum && left.shape() == right.shape()) {
    const Literal lowest = identity_of(operation, left.element());
    if (is_everywhere(left, lowest)) return right;
    if (is_everywhere(right, lowest)) return left;
  }
  return map(operation, {left, right});
}

/// An integer divisor of zero gives what it does in XLA.
Value division(Operation operation, const Value& left, const Value& right) {
  Value result = map(operation, {left, right});
  const auto divisor = uniform_element(right);
  if (is_float(left.element()) || (divisor && divisor->bits != 0)) return result;
  return select(equal(right, 0.0), operation == Operation::divide ? ~scalar_like(left, 0) : left,
                result);
}

Value raise(const Value& base, const Value& exponent) {
  const auto uniform = uniform_element(exponent);
  // A square root differs from a power at minus infinity.
  const bool is_whole = uniform && uniform->as_double() == std::floor(uniform->as_double());
  if (is_whole) return power(base, scalar(base.builder(), *uniform));
  return is_float(base.element()) ? map(Operation::power, {base, exponent}) : power(base, exponent);
}

Value shift_right_as(ElementType type, const Value& input, const Value& count) {
  if (!is_integer(input.element())) fail("expected integers, found {}", describe(input));
  return cast(map(Operation::shift_right, {cast(input, type), cast(count, type)}), input.element());
}

Value compare(Call& call, Value left, Value right) {
  expect_same_type(left, right);
  if (is_float(left.element()) && call.find("compare_type") != nullptr &&
      call.word("compare_type") == "TOTALORDER") {
    left = total_order_keys(left);
    right = total_order_keys(right);
  }
  const std::string_view direction = call.word("comparison_direction");
  if (direction == "EQ") return equal(left, right);
  if (direction == "NE") return ~equal(left, right);
  if (direction != "LT" && direction != "LE" && direction != "GT" && direction != "GE")
    fail("expected the direction EQ, NE, LT, LE, GT or GE");
  if (direction[0] == 'G') std::swap(left, right);
  const bool is_strict = direction[1] == 'T';
  if (left.element() == ElementType::boolean) return is_strict ? ~left & right : ~left | right;
  return is_strict ? less(left, right) : less_or_equal(left, right);
}

Operand constant_of(Builder& builder, const Attribute& value) {
  if (value.kind == Attribute::Kind::list) {
    Operands parts;
    for (const Attribute& item : value.items) parts.push_back(constant_of(builder, item));
    return Operand::of_tuple(std::move(parts));
  }
  if (value.kind != Attribute::Kind::tensor) fail("expected dense elements");
  const Shape shape(value.type.shape.begin(), value.type.shape.end());
  const Value elements(builder, value.tensor);
  return value.type.is_complex ? Operand::of_pairs(broadcast_to(elements, join(shape, {2})))
                               : broadcast_to(elements, shape);
}

void add_unary(Registry& registry) {
  const auto add = [&](const std::string& name,
                       const std::function<Value(const Value&)>& function) {
    registry.add(
        name,
        [function](Call& call) {
          call.expect_count(1);
          return function(call.input(0));
        },
        kElementwise);
  };
  for (const auto& [name, operation] :
       std::map<std::string, Operation>{{"abs", Operation::absolute},
                                        {"atan", Operation::arc_tangent},
                                        {"ceil", Operation::ceiling},
                                        {"cosine", Operation::cosine},
                                        {"erf", Operation::error_function},
                                        {"exponential", Operation::exponential},
                                        {"exponential_minus_one", Operation::exponential_minus_one},
                                        {"floor", Operation::floor},
                                        {"log", Operation::logarithm},
                                        {"log_plus_one", Operation::logarithm_one_plus},
                                        {"logistic", Operation::sigmoid},
                                        {"negate", Operation::negate},
                                        {"not", Operation::bitwise_not},
                                        {"round_nearest_even", Operation::round},
                                        {"sine", Operation::sine},
                                        {"sqrt", Operation::square_root},
                                        {"tanh", Operation::hyperbolic_tangent}}) {
    add(name, [known = operation](const Value& x) { return map(known, {x}); });
  }
  for (const auto& [name, formula] : std::map<std::string, Value (*)(const Value&)>{
           {"acos", arc_cosine},
           {"acosh", inverse_hyperbolic_cosine},
           {"asin", arc_sine},
           {"asinh", inverse_hyperbolic_sine},
           {"atanh", inverse_hyperbolic_tangent},
           {"cbrt", cube_root},
           {"cosh", hyperbolic_cosine},
           {"digamma", digamma},
           {"custom_call @cpu_digamma_ffi", digamma},
           {"custom_call @cpu_lgamma_ffi", log_gamma},
           {"erf_inv", inverse_error},
           {"erfc", complementary_error},
           {"lgamma", log_gamma},
           {"round_nearest_afz", round_away},
           {"exp2", [](const Value& x) { return power(scalar_like(x, 2), x); }},
           {"log2", [](const Value& x) { return logarithm_to(2, x); }},
           {"rsqrt", [](const Value& x) { return 1.0 / square_root(x); }},
           {"sinh", hyperbolic_sine},
           {"tan", tangent}}) {
    add(name, [wide = formula](const Value& x) {
      expect_float(x);
      return cast(wide(widen(x)), x.element());
    });
  }
  const auto on_integers = [](Value (*function)(const Value&)) {
    return [function](const Value& x) {
      if (!is_integer(x.element())) fail("expected integers, found {}", describe(x));
      return function(x);
    };
  };
  add("count_leading_zeros", on_integers(leading_zeros));
  add("popcnt", on_integers(population_count));
  add("sign", sign);
  add("square", [](const Value& x) { return x * x; });
  add("real", [](const Value& x) { return x; });
  add("imag", [](const Value& x) { return broadcast_to(scalar_like(x, 0), x.shape()); });
  add("is_finite", [](const Value& x) { return less(absolute(x), kInfinity); });
  add("is_inf", [](const Value& x) { return equal(absolute(x), kInfinity); });
  add("is_pos_inf", [](const Value& x) { return equal(x, kInfinity); });
  add("is_neg_inf", [](const Value& x) { return equal(x, -kInfinity); });
}

void add_binary(Registry& registry) {
  const auto add = [&](const std::string& name, const Binary& function) {
    registry.add(
        name,
        [function](Call& call) {
          call.expect_count(2);
          expect_same_type(call.input(0), call.input(1));
          return function(call.input(0), fitted(call, 1, 0));
        },
        kElementwise);
  };
  for (const auto& [name, operation] :
       std::map<std::string, Operation>{{"add", Operation::add},
                                        {"and", Operation::bitwise_and},
                                        {"maximum", Operation::maximum},
                                        {"minimum", Operation::minimum},
                                        {"multiply", Operation::multiply},
                                        {"or", Operation::bitwise_or},
                                        {"shift_left", Operation::shift_left},
                                        {"subtract", Operation::subtract},
                                        {"xor", Operation::bitwise_xor}}) {
    add(name, std::bind_front(arithmetic, operation));
  }
  add("divide", std::bind_front(division, Operation::divide));
  add("remainder", std::bind_front(division, Operation::remainder));
  add("power", raise);
  add("mulhi", multiply_high);
  add("atan2", [](const Value& y, const Value& x) {
    expect_float(x);
    return cast(angle(widen(y), widen(x)), x.element());
  });
  add("next_after", [](const Value& from, const Value& toward) {
    expect_float(from);
    return next_after(from, toward);
  });
  add("shift_right_arithmetic", [](const Value& x, const Value& count) {
    return shift_right_as(signed_type(x.element()), x, count);
  });
  add("shift_right_logical", [](const Value& x, const Value& count) {
    return shift_right_as(unsigned_type(x.element()), x, count);
  });
}

}  // namespace

void add_elementwise(Registry& registry) {
  add_unary(registry);
  add_binary(registry);
  const auto add = [&](const std::string& name, int count,
                       const std::function<Value(Call&)>& translation) {
    registry.add(
        name,
        [=](Call& call) {
          call.expect_count(count);
          return translation(call);
        },
        kElementwise);
  };
  add("compare", 2, [](Call& call) { return compare(call, call.input(0), fitted(call, 1, 0)); });
  add("select", 3, [](Call& call) {
    return select(fitted(call, 0, 1, true), call.input(1), fitted(call, 2, 1));
  });
  add("clamp", 3, [](Call& call) {
    return minimum(maximum(call.input(1), fitted(call, 0, 1, true)), fitted(call, 2, 1, true));
  });
  add("fma", 3, [](Call& call) {
    return map(Operation::multiply_add, {call.input(0), fitted(call, 1, 0), fitted(call, 2, 0)});
  });
  add("convert", 1, [](Call& call) { return cast(call.input(0), call.result_element()); });
  add("bitcast_convert", 1,
      [](Call& call) { return reinterpret(call.input(0), call.result_element()); });
  add("reduce_precision", 1, [](Call& call) {
    return reduce_precision(call.input(0), call.integer("exponent_bits"),
                            call.integer("mantissa_bits"));
  });
  for (const char* name : {"constant", "sdy.constant"}) {
    registry.add_general(
        name,
        [](Call& call) { return Operands{constant_of(call.builder(), call.attribute("value"))}; },
        kElementwise);
  }
  for (const char* name : {"partition_id", "replica_id"})
    add(name, 0, [](Call& call) { return scalar(call.builder(), {ElementType::uint32, 0}); });
  registry.add_general("map", [](Call& call) {
    Values inputs;
    for (int position = 0; position < call.count(); ++position)
      inputs.push_back(fitted(call, position, 0));
    return as_operands(call.region(0).on_elements(inputs));
  });
}

}  // namespace sessile::hlo
