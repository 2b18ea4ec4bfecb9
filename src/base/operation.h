#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "base/literal.h"

namespace sessile {

/// The scalar operations of every level, from the graph to the loop IR. `apply` defines them.
///
/// Operands share one type, but for the condition of `select`. Integers wrap. Narrow floats are
/// computed in float32 and rounded. No operation traps, so any may be evaluated speculatively.
enum class Operation : uint8_t {
  add,
  subtract,
  multiply,
  divide,     ///< Integers round toward zero; a zero divisor gives zero.
  remainder,  ///< Has the sign of the dividend; a zero integer divisor gives zero.
  minimum,    ///< A NaN in either operand gives NaN. The sign of a zero result is unspecified.
  maximum,
  power,         ///< Floats only.
  multiply_add,  ///< a * b + c, with one rounding or two.
  negate,
  absolute,
  floor,
  ceiling,
  round,  ///< To the nearest integer, ties to even.
  square_root,
  exponential,
  exponential_minus_one,
  logarithm,
  logarithm_one_plus,
  sigmoid,
  hyperbolic_tangent,
  error_function,
  sine,
  cosine,
  arc_tangent,
  less,
  less_or_equal,
  equal,
  bitwise_and,  ///< The bitwise operations take integers and booleans.
  bitwise_or,
  bitwise_xor,
  bitwise_not,
  shift_left,   ///< A count that is negative or at least the width shifts every bit out.
  shift_right,  ///< Arithmetic on signed types.
  select,
  /// Float to integer truncates and saturates, and NaN gives zero. Integer to integer wraps.
  cast,
  bit_cast,
  /// (index, extent), both int64: the index, counted from the end if it is negative. One that is
  /// out of range gives zero and makes the run fail.
  checked_index,
};

std::string_view name_of(Operation operation);
int arity(Operation operation);
bool is_comparison(Operation operation);
/// Whether it takes a polynomial, rather than an instruction or two.
bool is_transcendental(Operation operation);

Literal apply(Operation operation, ElementType result, std::span<const Literal> operands);

/// The result of reducing nothing with add, multiply, minimum, maximum, bitwise_and or bitwise_or.
Literal identity_of(Operation reduction, ElementType type);

}  // namespace sessile
