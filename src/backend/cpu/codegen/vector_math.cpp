#include "backend/cpu/codegen/vector_math.h"

#include <limits>
#include <numbers>

#include "base/error.h"

// Unless a comment says otherwise, coefficients minimise the largest relative error on the reduced
// range. docs/numerics.md lists the resulting bounds.

namespace sessile::cpu {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNotANumber = std::numeric_limits<double>::quiet_NaN();
constexpr ElementType kSingle = ElementType::float32;
constexpr ElementType kDouble = ElementType::float64;
/// Adding one of these rounds a small value to a whole number, which lands in the sum's low bits.
constexpr double kSingleRounder = 0x1.8p23;
constexpr double kDoubleRounder = 0x1.8p52;
/// Multiples of the first part of ln 2 are exact, also without a fused multiply-add.
constexpr double kLogTwoHigh = 0x1.62e4p-1;
constexpr double kLogTwoLow = std::numbers::ln2 - kLogTwoHigh;

Number round_to_whole(Operation rounding, Number x, const InstructionSet& instructions) {
  if (instructions.has_rounding) return x.apply(rounding);
  const double all_whole = x.type().element == kSingle ? 0x1p23 : 0x1p52;
  const Number magnitude = x.absolute();
  Number whole = (magnitude + all_whole - all_whole).unless(magnitude > all_whole, magnitude);
  whole = whole.times_sign_of(x);
  if (rounding == Operation::floor) return whole.unless(whole > x, whole - 1);
  if (rounding == Operation::ceiling) return whole.unless(whole < x, -(-whole - 1));
  return whole;
}

/// x = exponent ln 2 + rest. The low bits of `biased` hold the exponent plus a bias.
struct Reduced {
  Number biased;
  Number exponent;
  Number rest;
};

Reduced reduce_by_log_two(Number x, int bias) {
  const Number biased = x.multiply_add(std::numbers::log2e, kSingleRounder + bias);
  const Number exponent = biased - (kSingleRounder + bias);
  const Number rest = exponent.multiply_add(-kLogTwoLow, exponent.multiply_add(-kLogTwoHigh, x));
  return {biased.bits(), exponent, rest};
}

Number exponential(Number x, const InstructionSet& instructions) {
  // At the lower limit both factors below are zero, so that masked scores cause no slow underflow.
  const auto [biased, exponent, rest] = reduce_by_log_two(x.at_least(-176).at_most(89), 2 * 127);
  const Number near_one =
      rest.polynomial({1, 0.999999706, 0.499991473, 0.166676387, 0.0418982303, 0.008290259});
  if (instructions.can_scale(x.type().lanes)) {
    loop::Instruction scale{loop::Opcode::operation, x.type(), Operation::shift_left};
    scale.operands = {near_one.value(), exponent.value()};
    return {x.builder(), x.builder().add_pure(std::move(scale))};
  }
  // Two factors reach the subnormal numbers and infinity.
  const Number first = biased << 22 & 0x7f800000;
  return near_one * first.bit_cast(kSingle) * ((biased << 23) - first).bit_cast(kSingle);
}

Number exponential_minus_one(Number x) {
  const auto [biased, exponent, rest] = reduce_by_log_two(x.at_least(-20).at_most(89), 126);
  const Number tail =
      rest.polynomial({0.499999981, 0.166665433, 0.041667201, 0.00836655731, 0.00138825145});
  // Half the power of two, because the whole may overflow where the result does not.
  const Number half = (biased << 23).bit_cast(kSingle);
  const Number result = half.multiply_add((rest * rest).multiply_add(tail, rest), half - 0.5) * 2;
  return result.unless(x.absolute() < 0x1p-25, x);
}

/// A positive normal number as `significand` times two to the `exponent`, with the significand
/// between the square roots of one half and of two.
struct Split {
  Number significand;
  Number exponent;
};

Split split(Number x) {
  const ElementType element = x.type().element;
  const int fraction_bits = element == kSingle ? 23 : 52;
  const Number exponent = (x.bits() - x.like(std::numbers::sqrt2 / 2).bits()) >> fraction_bits;
  return {(x.bits() - (exponent << fraction_bits)).bit_cast(element),
          exponent.cast(ElementType::int32).cast(element)};
}

/// Replaces the logarithm where x is not positive and finite.
Number with_logarithm_limits(Number logarithm, Number x) {
  return logarithm.unless(~(x < kInfinity), x)
      .unless(x < 0, kNotANumber)
      .unless(x.equals(0), -kInfinity);
}

/// The logarithm of a positive normal number times two to the `scale`, plus a small correction.
Number corrected_logarithm(Number x, Number scale, Number correction) {
  const Split parts = split(x);
  const Number exponent = parts.exponent + scale;
  const Number rest = parts.significand - 1;
  const Number tail =
      rest.polynomial({-0.499999883, 0.333333257, -0.250015832, 0.200019747, -0.166090768,
                       0.141818054, -0.132430184, 0.129045795, -0.076218837});
  const Number low =
      (rest * rest).multiply_add(tail, exponent.multiply_add(kLogTwoLow, correction));
  return exponent.multiply_add(kLogTwoHigh, low + rest);
}

Number logarithm(Number x) {
  const Number is_subnormal = x < 0x1p-126;
  const Number scale = x.like(0).unless(is_subnormal, -23);
  return with_logarithm_limits(
      corrected_logarithm(x.unless(is_subnormal, x * 0x1p23), scale, x.like(0)), x);
}

Number logarithm_one_plus(Number x) {
  const Number sum = x + 1;
  const Number lost = (x - (sum - 1)) / sum;
  return with_logarithm_limits(corrected_logarithm(sum, x.like(0), lost), sum)
      .unless(x.equals(0), x);
}

/// x P(x²) / Q(x²), within [-1, 1]. The quotient passes one before x reaches `limit`, so that the
/// result ends at exactly one.
Number saturating_rational(Number x, double limit, std::initializer_list<double> numerator,
                           std::initializer_list<double> denominator) {
  const Number clamped = x.at_least(-limit).at_most(limit);
  const Number square = clamped * clamped;
  const Number top = clamped * square.polynomial(numerator);
  return (top / square.polynomial(denominator)).at_least(-1).at_most(1);
}

Number hyperbolic_tangent(Number x) {
  return saturating_rational(x, 11, {1, 0.133839807, 0.00349899656, 2.06612707e-05, 1.34198334e-08},
                             {1, 0.467173022, 0.0258902082, 0.000329103917, 7.80473402e-07});
}

Number error_function(Number x) {
  return saturating_rational(
      x, 4.5, {1.12837915, 0.190407, 0.0527487996, 0.00376564145, 0.000284883557, 2.05008684e-06},
      {1, 0.502076551, 0.114109337, 0.0149692654, 0.00116254197, 3.8091754e-05});
}

/// A float32 angle as a float64 count of turns in [-1/2, 1/2]. The pieces of 1 / 2π are so short
/// that each product is exact, so that whole turns drop out with no loss, however large the angle.
Number turns_of(Number angle, const InstructionSet& instructions) {
  const Number wide = angle.cast(kDouble);
  Number turns = wide.like(0);
  for (double piece : {0x1.45f306cp-3, 0x1.c9c882ap-31, 0x1.4fe13a8p-61, 0x1.f47d4dp-88,
                       0x1.bb81b6cp-115, 0x1.4acc9e21c821p-145}) {
    turns = wide.multiply_add(piece, turns);
    turns = turns - round_to_whole(Operation::round, turns, instructions);
  }
  return turns;
}

/// For at most a quarter turn either way.
Number sine_of_turns(Number turns) {
  return (turns * (turns * turns)
                      .polynomial({6.2831852738099485, -41.34167748221887, 81.60223145366416,
                                   -76.57499654117116, 39.710948406883226}))
      .cast(kSingle);
}

Number sine(Number x, const InstructionSet& instructions) {
  const Number turns = turns_of(x.absolute(), instructions);
  const Number magnitude = turns.absolute();
  const Number folded = magnitude.unless(magnitude > 0.25, magnitude.like(0.5) - magnitude);
  return sine_of_turns(folded.times_sign_of(turns)).times_sign_of(x);
}

Number cosine(Number x, const InstructionSet& instructions) {
  const Number turns = turns_of(x, instructions);
  return sine_of_turns(turns.like(0.25) - turns.absolute());
}

Number arc_tangent(Number x) {
  const Number magnitude = x.absolute();
  const Number is_steep = magnitude > 1;
  const Number slope = magnitude.unless(is_steep, x.like(1) / magnitude);
  const Number square = slope * slope;
  const Number tail = square.polynomial({-0.333331527, 0.199937728, -0.142110553, 0.106660047,
                                         -0.075522145, 0.0432118635, -0.0163679297, 0.00292069268});
  const Number angle = (slope * square).multiply_add(tail, slope);
  return angle.unless(is_steep, x.like(std::numbers::pi / 2) - angle).times_sign_of(x);
}

/// Float64 and Taylor series leave enough bits after the logarithm is multiplied.
Number power_of_magnitude(Number magnitude, Number y) {
  const Number wide = magnitude.cast(kDouble);
  const auto [significand, exponent] = split(wide);
  const Number ratio = (significand - 1) / (significand + 1);
  const Number series =
      (ratio * ratio).polynomial({2, 2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9, 2.0 / 11, 2.0 / 13});
  const Number binary_logarithm =
      with_logarithm_limits((ratio * series).multiply_add(std::numbers::log2e, exponent), wide);

  const Number product = (binary_logarithm * y.cast(kDouble)).at_least(-200).at_most(200);
  const Number biased = product + (kDoubleRounder + 1023);
  const Number rest = (product - (biased - (kDoubleRounder + 1023))) * std::numbers::ln2;
  const Number near_one = rest.polynomial(
      {1, 1, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720, 1.0 / 5040, 1.0 / 40320});
  return (near_one * (biased.bits() << 52).bit_cast(kDouble)).cast(kSingle);
}

Number power(Number x, Number y, const InstructionSet& instructions) {
  const auto is_whole = [&](Number value) {
    return round_to_whole(Operation::round, value, instructions).equals(value);
  };
  const Number magnitude = x.absolute();
  const Number result = power_of_magnitude(magnitude, y)
                            .unless(magnitude.equals(1) & y.absolute().equals(kInfinity), 1);
  return result.unless(is_whole(y) & ~is_whole(y * 0.5), result.times_sign_of(x))
      .unless((x < 0) & (x > -kInfinity) & ~is_whole(y), kNotANumber)
      .unless(x.equals(1) | y.equals(0), 1);
}

}  // namespace

Number expand_float_operation(Operation operation, std::span<const Number> operands,
                              const InstructionSet& instructions) {
  const Number x = operands.front();
  const Number y = operands.back();
  if (operation == Operation::floor || operation == Operation::ceiling ||
      operation == Operation::round) {
    return round_to_whole(operation, x, instructions);
  }
  if (x.type().element == kDouble) {
    if (operation != Operation::sigmoid) {
      return operands.size() == 1 ? x.apply(operation) : x.apply(operation, y);
    }
    const Number small = (-x.absolute()).apply(Operation::exponential);
    return x.like(1).unless(x < 0, small) / (small + 1);
  }
  switch (operation) {
    case Operation::remainder:
      return x.cast(kDouble).apply(operation, y.cast(kDouble)).cast(kSingle);
    case Operation::power:
      return power(x, y, instructions);
    case Operation::exponential:
      return exponential(x, instructions);
    case Operation::exponential_minus_one:
      return exponential_minus_one(x);
    case Operation::logarithm:
      return logarithm(x);
    case Operation::logarithm_one_plus:
      return logarithm_one_plus(x);
    case Operation::sigmoid:
      return x.like(1) / (exponential(-x, instructions) + 1);
    case Operation::hyperbolic_tangent:
      return hyperbolic_tangent(x);
    case Operation::error_function:
      return error_function(x);
    case Operation::sine:
      return sine(x, instructions);
    case Operation::cosine:
      return cosine(x, instructions);
    case Operation::arc_tangent:
      return arc_tangent(x);
    default:
      throw InternalError(fmt::format("{} has no expansion", name_of(operation)));
  }
}

bool needs_expansion(Operation operation) {
  return is_transcendental(operation) || operation == Operation::remainder ||
         operation == Operation::floor || operation == Operation::ceiling ||
         operation == Operation::round;
}

}  // namespace sessile::cpu
