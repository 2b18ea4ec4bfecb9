#include "base/operation.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "base/error.h"

namespace sessile {
namespace {

constexpr std::array<std::string_view, 38> kNames = {"add",
                                                     "subtract",
                                                     "multiply",
                                                     "divide",
                                                     "remainder",
                                                     "minimum",
                                                     "maximum",
                                                     "power",
                                                     "multiply_add",
                                                     "negate",
                                                     "absolute",
                                                     "floor",
                                                     "ceiling",
                                                     "round",
                                                     "square_root",
                                                     "exponential",
                                                     "exponential_minus_one",
                                                     "logarithm",
                                                     "logarithm_one_plus",
                                                     "sigmoid",
                                                     "hyperbolic_tangent",
                                                     "error_function",
                                                     "sine",
                                                     "cosine",
                                                     "arc_tangent",
                                                     "less",
                                                     "less_or_equal",
                                                     "equal",
                                                     "bitwise_and",
                                                     "bitwise_or",
                                                     "bitwise_xor",
                                                     "bitwise_not",
                                                     "shift_left",
                                                     "shift_right",
                                                     "select",
                                                     "cast",
                                                     "bit_cast",
                                                     "checked_index"};
static_assert(kNames.size() == static_cast<size_t>(Operation::checked_index) + 1);

double apply_to_floats(Operation operation, double first, double second, double third) {
  switch (operation) {
    case Operation::add:
      return first + second;
    case Operation::subtract:
      return first - second;
    case Operation::multiply:
      return first * second;
    case Operation::divide:
      return first / second;
    case Operation::remainder:
      return std::fmod(first, second);
    case Operation::minimum:
      return std::isnan(first) || first < second ? first : second;
    case Operation::maximum:
      return std::isnan(first) || first > second ? first : second;
    case Operation::power:
      return std::pow(first, second);
    case Operation::multiply_add:
      return std::fma(first, second, third);
    case Operation::negate:
      return -first;
    case Operation::absolute:
      return std::abs(first);
    case Operation::floor:
      return std::floor(first);
    case Operation::ceiling:
      return std::ceil(first);
    case Operation::round:
      return std::nearbyint(first);
    case Operation::square_root:
      return std::sqrt(first);
    case Operation::exponential:
      return std::exp(first);
    case Operation::exponential_minus_one:
      return std::expm1(first);
    case Operation::logarithm:
      return std::log(first);
    case Operation::logarithm_one_plus:
      return std::log1p(first);
    case Operation::sigmoid:
      return first < 0 ? std::exp(first) / (1 + std::exp(first)) : 1 / (1 + std::exp(-first));
    case Operation::hyperbolic_tangent:
      return std::tanh(first);
    case Operation::error_function:
      return std::erf(first);
    case Operation::sine:
      return std::sin(first);
    case Operation::cosine:
      return std::cos(first);
    case Operation::arc_tangent:
      return std::atan(first);
    default:
      throw InternalError(fmt::format("{} does not take floats", name_of(operation)));
  }
}

/// Operands are extended to 64 bits as their type says, and the caller truncates the result.
uint64_t apply_to_integers(Operation operation, ElementType type, uint64_t first, uint64_t second,
                           uint64_t third) {
  const bool is_signed = is_signed_integer(type);
  const auto left = static_cast<int64_t>(first);
  const auto right = static_cast<int64_t>(second);
  const bool is_less = is_signed ? left < right : first < second;
  const bool shifts_out = second >= uint64_t{8} * size_of(type);
  switch (operation) {
    case Operation::add:
      return first + second;
    case Operation::subtract:
      return first - second;
    case Operation::multiply:
      return first * second;
    case Operation::multiply_add:
      return first * second + third;
    case Operation::divide:
      if (second == 0) return 0;
      if (!is_signed) return first / second;
      return right == -1 ? 0 - first : static_cast<uint64_t>(left / right);
    case Operation::remainder:
      if (second == 0) return 0;
      if (!is_signed) return first % second;
      return right == -1 ? 0 : static_cast<uint64_t>(left % right);
    case Operation::minimum:
      return is_less ? first : second;
    case Operation::maximum:
      return is_less ? second : first;
    case Operation::negate:
      return 0 - first;
    case Operation::absolute:
      return is_signed && left < 0 ? 0 - first : first;
    case Operation::floor:
    case Operation::ceiling:
    case Operation::round:
      return first;
    case Operation::bitwise_and:
      return first & second;
    case Operation::bitwise_or:
      return first | second;
    case Operation::bitwise_xor:
      return first ^ second;
    case Operation::bitwise_not:
      return type == ElementType::boolean ? first ^ 1 : ~first;
    case Operation::shift_left:
      return shifts_out ? 0 : first << second;
    case Operation::shift_right:
      if (is_signed) return static_cast<uint64_t>(left >> (shifts_out ? 63 : second));
      return shifts_out ? 0 : first >> second;
    default:
      throw InternalError(fmt::format("{} does not take integers", name_of(operation)));
  }
}

template <typename Number>
bool holds(Operation comparison, Number left, Number right) {
  if (comparison == Operation::less) return left < right;
  return comparison == Operation::equal ? left == right : left <= right;
}

bool compare(Operation comparison, const Literal& left, const Literal& right) {
  if (is_float(left.type)) return holds(comparison, left.as_double(), right.as_double());
  if (left.type == ElementType::uint64) return holds(comparison, left.bits, right.bits);
  return holds(comparison, left.as_integer(), right.as_integer());
}

Literal convert(const Literal& value, ElementType type) {
  if (is_float(value.type)) return Literal::from_double(type, value.as_double());
  if (value.type == ElementType::uint64 && is_float(type)) {
    return Literal::from_double(
        type, type == ElementType::float64 ? value.as_double() : static_cast<float>(value.bits));
  }
  return Literal::from_integer(type, value.as_integer());
}

}  // namespace

std::string_view name_of(Operation operation) { return kNames.at(static_cast<size_t>(operation)); }

int arity(Operation operation) {
  if (operation == Operation::multiply_add || operation == Operation::select) return 3;
  const bool is_unary = (operation >= Operation::negate && operation <= Operation::arc_tangent) ||
                        operation == Operation::bitwise_not || operation == Operation::cast ||
                        operation == Operation::bit_cast;
  return is_unary ? 1 : 2;
}

bool is_comparison(Operation operation) {
  return operation >= Operation::less && operation <= Operation::equal;
}

bool is_transcendental(Operation operation) {
  return operation == Operation::power ||
         (operation >= Operation::exponential && operation <= Operation::arc_tangent);
}

Literal apply(Operation operation, ElementType result, std::span<const Literal> operands) {
  ensure(std::ssize(operands) == arity(operation), "an operation has the wrong count of operands");
  const Literal& first = operands.front();
  const Literal& second = operands[operands.size() / 2];
  const Literal& third = operands.back();
  if (is_comparison(operation)) return {result, compare(operation, first, second) ? 1U : 0U};
  switch (operation) {
    case Operation::select:
      return first.bits != 0 ? second : third;
    case Operation::cast:
      return convert(first, result);
    case Operation::bit_cast:
      return result == ElementType::boolean ? convert(first, result) : Literal{result, first.bits};
    case Operation::checked_index: {
      const int64_t index = first.as_integer();
      const int64_t extent = second.as_integer();
      if (index >= extent || index < -extent) return {result, 0};
      return Literal::from_integer(result, index < 0 ? index + extent : index);
    }
    default:
      break;
  }
  if (is_float(result)) {
    return Literal::from_double(result, apply_to_floats(operation, first.as_double(),
                                                        second.as_double(), third.as_double()));
  }
  const uint64_t bits = apply_to_integers(operation, result, first.as_integer(),
                                          second.as_integer(), third.as_integer());
  return Literal::from_integer(result, static_cast<int64_t>(bits));
}

Literal identity_of(Operation reduction, ElementType type) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  switch (reduction) {
    case Operation::add:
    case Operation::bitwise_or:
      return Literal::from_integer(type, 0);
    case Operation::multiply:
      return Literal::from_integer(type, 1);
    case Operation::bitwise_and:
      return Literal::from_integer(type, -1);
    case Operation::minimum:
      return Literal::from_double(type, kInfinity);
    case Operation::maximum:
      return Literal::from_double(type, type == ElementType::boolean ? 0 : -kInfinity);
    default:
      throw InternalError(fmt::format("{} is not a reduction", name_of(reduction)));
  }
}

}  // namespace sessile
