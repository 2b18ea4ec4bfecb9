#include "ops/elementwise.h"

#include <limits>

#include "frontend/onnx/registry.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"
#include "ops/trigonometry.h"

namespace sessile::onnx {
namespace {

using namespace ops;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Value hard_sigmoid(const Value& x, double alpha, double beta) {
  return clamp(x * alpha + beta, 0, 1);
}

Value elu(const Value& x, double alpha) {
  return select(less(x, 0.0), exponential_minus_one(x) * alpha, x);
}

Value clip(Call& call) {
  Value result = call.input(0);
  if (call.opset() < 11) {
    constexpr float kLargest = std::numeric_limits<float>::max();
    return clamp(result, call.real("min", -kLargest), call.real("max", kLargest));
  }
  if (const Value lowest = call.optional_input(1)) result = maximum(result, as_scalar(lowest));
  if (const Value highest = call.optional_input(2)) result = minimum(result, as_scalar(highest));
  return result;
}

Value is_infinite(Call& call) {
  const Value x = call.input(0);
  expect_float(x);
  const bool negative = call.flag("detect_negative", true);
  const bool positive = call.flag("detect_positive", true);
  if (negative && positive) return equal(absolute(x), kInfinity);
  if (negative || positive) return equal(x, negative ? -kInfinity : kInfinity);
  return less(x, x);
}

Value combine_all(Operation operation, const std::vector<Value>& inputs) {
  Value result = inputs[0];
  for (size_t next = 1; next < inputs.size(); ++next)
    result = map(operation, {result, inputs[next]});
  return result;
}

Operands dropout(Call& call) {
  call.ignore({"ratio", "seed"});
  if (call.opset() < 7 && !call.flag("is_test")) fail("training is not supported");
  const Value x = call.input(0);
  const auto is_nonzero = [&](int position, std::string_view name) {
    const Tensor value = call.constant_input(position, name);
    return value.size() != 1 || value.get(0).as_double() != 0;
  };
  const Value ratio = call.optional_input(1);
  if (call.optional_input(2) && is_nonzero(2, "training_mode") &&
      (!ratio || is_nonzero(1, "ratio"))) {
    fail("training_mode is not supported");
  }
  const ElementType mask_type = call.opset() < 10 ? x.element() : ElementType::boolean;
  if (!call.wants_output(1)) return {x};
  return {x, broadcast_to(scalar(call.builder(), Literal::from_integer(mask_type, 1)), x.shape())};
}

void add_primitives(Registry& registry) {
  using enum Operation;
  const std::initializer_list<std::pair<std::string_view, Operation>> primitives = {
      {"Abs", Operation::absolute},
      {"Add", add},
      {"And", bitwise_and},
      {"Atan", Operation::arc_tangent},
      {"BitwiseAnd", bitwise_and},
      {"BitwiseNot", bitwise_not},
      {"BitwiseOr", bitwise_or},
      {"BitwiseXor", bitwise_xor},
      {"Ceil", ceiling},
      {"Cos", cosine},
      {"Equal", Operation::equal},
      {"Erf", error_function},
      {"Exp", Operation::exponential},
      {"Expm1", Operation::exponential_minus_one},
      {"Floor", Operation::floor},
      {"Less", Operation::less},
      {"LessOrEqual", less_or_equal},
      {"Log1p", Operation::logarithm_one_plus},
      {"Mul", multiply},
      {"Neg", negate},
      {"Not", bitwise_not},
      {"Or", bitwise_or},
      {"Round", Operation::round},
      {"Sigmoid", Operation::sigmoid},
      {"Sin", sine},
      {"Sqrt", Operation::square_root},
      {"Sub", subtract},
      {"Tanh", Operation::hyperbolic_tangent},
      {"Where", Operation::select},
      {"Xor", bitwise_xor}};
  for (const auto& primitive : primitives) {
    registry.add(primitive.first, [operation = primitive.second](Call& call) {
      std::vector<Value> operands;
      while (std::ssize(operands) < arity(operation)) {
        operands.push_back(call.input(static_cast<int>(operands.size())));
      }
      return map(operation, operands);
    });
  }
  registry.add("Div", [](Call& call) {
    return map(divide, {call.input(0), checked_divisor(call.input(1), call.input(0))});
  });
  registry.add("Log", [](Call& call) { return careful_logarithm(call.input(0)); });
}

/// Functions of floats that take several steps, which narrow floats take in float32.
void add_formulas(Registry& registry) {
  using Formula = Value (*)(const Value&, Call&);
  const auto add = [&](std::string_view name, Formula formula) {
    registry.add(name, [formula](Call& call) {
      const Value x = call.input(0);
      expect_float(x);
      return cast(formula(widen(x), call), x.element());
    });
  };
  add("Acos", [](const Value& x, Call&) { return arc_cosine(x); });
  add("Acosh", [](const Value& x, Call&) { return inverse_hyperbolic_cosine(x); });
  add("Asin", [](const Value& x, Call&) { return arc_sine(x); });
  add("Asinh", [](const Value& x, Call&) { return inverse_hyperbolic_sine(x); });
  add("Atanh", [](const Value& x, Call&) { return inverse_hyperbolic_tangent(x); });
  add("Celu", [](const Value& x, Call& call) {
    const double alpha = call.real("alpha", 1);
    return select(less(x, 0.0), exponential_minus_one(x / alpha) * alpha, x);
  });
  add("Cosh", [](const Value& x, Call&) { return hyperbolic_cosine(x); });
  add("Elu", [](const Value& x, Call& call) { return elu(x, call.real("alpha", 1)); });
  add("GeGLU", [](const Value& x, Call& call) {
    return gelu(x, call.choose<bool>("approximate", {{"none", false}, {"tanh", true}})) *
           widen(call.input(1));
  });
  add("Gelu", [](const Value& x, Call& call) {
    return gelu(x, call.choose<bool>("approximate", {{"none", false}, {"tanh", true}}));
  });
  add("HardSigmoid", [](const Value& x, Call& call) {
    return hard_sigmoid(x, call.real("alpha", 0.2F), call.real("beta", 0.5F));
  });
  add("HardSwish", [](const Value& x, Call&) { return x * hard_sigmoid(x, 1.0 / 6, 0.5); });
  add("LeakyRelu", [](const Value& x, Call& call) {
    return select(less(x, 0.0), x * call.real("alpha", 0.01F), x);
  });
  add("Mish", [](const Value& x, Call&) { return x * hyperbolic_tangent(softplus(x)); });
  add("Reciprocal", [](const Value& x, Call&) { return 1.0 / x; });
  add("Selu", [](const Value& x, Call& call) {
    return elu(x, call.real("alpha", 1.67326319F)) * call.real("gamma", 1.05070102F);
  });
  add("Sinh", [](const Value& x, Call&) { return hyperbolic_sine(x); });
  add("Softplus", [](const Value& x, Call&) { return softplus(x); });
  add("Softsign", [](const Value& x, Call&) { return x / (absolute(x) + 1.0); });
  add("SwiGLU", [](const Value& x, Call& call) {
    return x * sigmoid(x * call.real("alpha", 1)) * widen(call.input(1));
  });
  add("Swish", [](const Value& x, Call& call) { return x * sigmoid(x * call.real("alpha", 1)); });
  add("Tan", [](const Value& x, Call&) { return tangent(x); });
  add("ThresholdedRelu",
      [](const Value& x, Call& call) { return select(less(call.real("alpha", 1), x), x, 0.0); });
}

}  // namespace

void add_elementwise(Registry& registry) {
  add_primitives(registry);
  add_formulas(registry);
  registry.add("BitCast", [](Call& call) { return bit_cast(call.input(0), call.type("to")); });
  registry.add("BitShift", [](Call& call) {
    call.text("direction");
    return map(call.choose<Operation>("direction", {{"LEFT", Operation::shift_left},
                                                    {"RIGHT", Operation::shift_right}}),
               {call.input(0), call.input(1)});
  });
  registry.add("Clip", clip);
  registry.add_general("Dropout", dropout);
  registry.add("Greater", [](Call& call) { return less(call.input(1), call.input(0)); });
  registry.add("GreaterOrEqual", [](Call& call) {
    return map(Operation::less_or_equal, {call.input(1), call.input(0)});
  });
  registry.add("IsInf", is_infinite);
  registry.add("IsNaN", [](Call& call) { return ~equal(call.input(0), call.input(0)); });
  registry.add("Max",
               [](Call& call) { return combine_all(Operation::maximum, call.all_inputs()); });
  registry.add("Mean", [](Call& call) {
    std::vector<Value> inputs = call.all_inputs();
    for (Value& input : inputs) input = widen(input);
    return cast(combine_all(Operation::add, inputs) / call.input_count(), call.input(0).element());
  });
  registry.add("Min",
               [](Call& call) { return combine_all(Operation::minimum, call.all_inputs()); });
  registry.add("Mod", [](Call& call) {
    const Value divisor = checked_divisor(call.input(1), call.input(0));
    return call.flag("fmod") ? map(Operation::remainder, {call.input(0), divisor})
                             : floor_remainder(call.input(0), divisor);
  });
  registry.add("Pow", [](Call& call) { return power(call.input(0), call.input(1)); });
  registry.add("PRelu", [](Call& call) {
    const Value x = call.input(0);
    return select(less(x, 0.0), x * broadcast_to(call.input(1), x.shape()), x);
  });
  registry.add("Relu", [](Call& call) { return maximum(call.input(0), 0.0); });
  registry.add("Shrink", [](Call& call) {
    const Value input = call.input(0);
    const Value x = is_float(input.element()) ? widen(input) : cast(input, ElementType::float64);
    const double bias = call.real("bias", 0);
    const double limit = call.real("lambd", 0.5F);
    return cast(select(less(x, -limit), x + bias, select(less(limit, x), x - bias, 0.0)),
                input.element());
  });
  registry.add("Sign", [](Call& call) { return sign(call.input(0)); });
  registry.add("Sum", [](Call& call) { return combine_all(Operation::add, call.all_inputs()); });
}

}  // namespace sessile::onnx
