#include "ops/fourier.h"

#include <bit>
#include <cmath>
#include <numbers>

#include "ops/contraction.h"
#include "ops/control_flow.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"

// Complex tensors here are [..., 2, samples], and `sign` is that of the roots' angles.
namespace sessile::ops {
namespace {

/// A product with a matrix of this size takes about as long as a pass over its operand.
constexpr int64_t kUsualRadix = 32;
/// A prime factor above this is cheaper as a convolution.
constexpr int64_t kLargestRadix = 256;

/// Powers of the first root of unity, whose parts go on a new axis before the last.
Value roots(const Value& exponents, const Expr& period, double sign, ElementType type) {
  const Value whole = index_scalar(exponents.builder(), maximum(period, 1));
  const Value turns = cast(map(Operation::remainder, {exponents, whole}), ElementType::float64) /
                      cast(whole, ElementType::float64);
  const int axis = exponents.rank() - 1;
  const Value parts = positions_along(exponents.builder(), 2, 0, 2);
  const Value shifted = unsqueeze(turns, {axis}) - cast(parts, turns.element()) * (sign / 4);
  // By symmetry the angle stays below a quarter turn, so that zeros and ones are exact.
  const Value folded = absolute(shifted - round(shifted));
  return cast(map(Operation::sine, {(0.25 - folded) * (2 * std::numbers::pi)}), type);
}

Value part_of(const Value& complex, int position) {
  return slice(complex, complex.rank() - 2, position, 1);
}

Value times_imaginary_unit(const Value& complex) {
  const Value parts = cast(positions_along(complex.builder(), 2, 0, 2), complex.element());
  return reverse(complex, complex.rank() - 2) * (parts * 2.0 - 1.0);
}

/// The left operand may be real.
Value multiply(const Value& left, const Value& right) {
  const Value real = part_of(left, 0) * right;
  return left.size(-2) == 1 ? real : real + part_of(left, 1) * times_imaginary_unit(right);
}

/// The transform as a real matrix: [part, sample] by [part, frequency].
Value matrix_for(const Value& signal, int64_t length, double sign) {
  Builder& builder = signal.builder();
  const Value exponents = positions_along(builder, length, 0, 2) * positions_along(builder, length);
  Value rows = roots(exponents, length, sign, signal.element());
  if (signal.size(-2) == 2) rows = concatenate({rows, times_imaginary_unit(rows)}, 0);
  return reshape(rows, {rows.size(0), 2 * length});
}

/// The factor to take first, so that all steps are about equally large. One if there is none.
int64_t radix_for(int64_t length) {
  if (length <= kUsualRadix) return length;
  const auto size = static_cast<double>(length);
  const double ideal = std::pow(size, 1 / std::ceil(std::log(size) / std::log(kUsualRadix)));
  int64_t best = 1;
  const auto distance = [&](int64_t radix) {
    return std::abs(std::log(static_cast<double>(radix) / ideal));
  };
  for (int64_t radix = 2; radix <= std::min(length, kLargestRadix); ++radix) {
    if (length % radix == 0 && (best == 1 || distance(radix) < distance(best))) best = radix;
  }
  return best;
}

Value with_length(const Value& signal, const Expr& length) {
  Shape after(signal.rank());
  after.back() = length - signal.size(-1);
  return pad(signal, Shape(signal.rank()), after);
}

Value by_convolution(const Value& signal, double sign);

/// Cooley and Tukey's, for a fixed length, with a matrix product for each factor.
Value by_factors(const Value& signal, double sign) {
  Builder& builder = signal.builder();
  const int64_t length = signal.size(-1).offset();
  const int64_t radix = radix_for(length);
  if (radix == 1 && length > 1) return by_convolution(signal, sign);
  const int64_t rest = length / radix;
  const Shape batch = part(signal.shape(), 0, signal.rank() - 2);
  const Value matrix = matrix_for(signal, radix, sign);
  const Shape result = join(batch, {2, length});
  if (rest == 1)
    return reshape(matrix_product(reshape(signal, join(batch, {matrix.size(0)})), matrix), result);
  const Value first = matrix_product(transpose(matrix, {1, 0}),
                                     reshape(signal, join(batch, {matrix.size(0), rest})));
  const Value exponents = positions_along(builder, radix, 0, 2) * positions_along(builder, rest);
  const Value turned = multiply(move_axis(reshape(first, join(batch, {2, radix, rest})), -2, -3),
                                roots(exponents, length, sign, signal.element()));
  return reshape(move_axis(by_factors(turned, sign), -3, -1), result);
}

/// Stockham's, for an open length that is a power of two and at least two.
Value by_halves(const Value& signal, double sign) {
  Builder& builder = signal.builder();
  const Expr length = signal.size(-1);
  const auto step = [&](Builder& inner, const std::vector<Value>& arguments) {
    const Value& before = arguments[1];
    const Value span = map(Operation::shift_left, {index_scalar(inner, 1), arguments[0]});
    const Value half = index_scalar(inner, length / 2);
    const Value own = positions_along(inner, length);
    const Value source = ((own / 2.0) & ~(span - 1.0)) | (own & (span - 1.0));
    const Value root = gather(arguments[2], (own & (span * 2.0 - 1.0)) * (half / span), 1);
    const int last = before.rank() - 1;
    return std::vector{less(span, half), gather(before, source, last) +
                                             multiply(gather(before, source + half, last), root)};
  };
  const Value table = roots(positions_along(builder, length), length, sign, signal.element());
  return repeat({}, boolean_scalar(builder, true), {signal}, {table}, step)[0];
}

/// The least power of two that is at least two and at least `size`.
Expr power_of_two_for(Builder& builder, const Expr& size) {
  if (const auto fixed = size.constant())
    return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(*fixed)));
  constexpr int64_t kLargestExponent = 30;
  builder.require((int64_t{1} << kLargestExponent) - size, "the transform is too long");
  const Value one = index_scalar(builder, 1);
  const Value powers =
      map(Operation::shift_left, {one, positions_along(builder, kLargestExponent)});
  const Value below = select(less(powers, index_scalar(builder, size)), powers, 1.0);
  return builder.extent((reduce(Operation::maximum, below, {0}, false) * 2.0).node(),
                        {2, int64_t{1} << kLargestExponent});
}

/// Bluestein's, for any length: a circular convolution with a chirp, at a power of two.
Value by_convolution(const Value& signal, double sign) {
  Builder& builder = signal.builder();
  const Expr length = signal.size(-1);
  const Expr padded = power_of_two_for(builder, 2 * length - 1);
  const auto transform = padded.constant() ? by_factors : by_halves;
  const auto chirp = [&](const Value& positions, double direction) {
    return roots(positions * positions, 2 * length, direction, signal.element());
  };
  const Value positions = positions_along(builder, padded);
  const Value size = index_scalar(builder, padded);
  const Value filter = transform(chirp(minimum(positions, size - positions), -sign), -1) /
                       cast(size, signal.element());
  const Value turns = chirp(positions_along(builder, length), sign);
  const Value spectrum = transform(with_length(multiply(signal, turns), padded), -1);
  return multiply(with_length(transform(multiply(spectrum, filter), 1), length), turns);
}

}  // namespace

Value fourier_transform(const Value& signal, const Expr& length, bool is_inverse) {
  const double sign = is_inverse ? 1 : -1;
  const auto fixed = length.constant();
  if (fixed == 0) return view(signal, join(part(signal.shape(), 0, signal.rank() - 2), {2, 0}), {});
  // In float64, frequencies that cancel come out as zero. That is worth its time on short signals.
  const bool is_long = fixed > kUsualRadix;
  const Value whole =
      with_length(is_long ? widen(signal) : cast(signal, ElementType::float64), length);
  return fixed ? by_factors(whole, sign) : by_convolution(whole, sign);
}

Value with_mirror_images(const Value& half, const Expr& length) {
  Builder& builder = half.builder();
  const Expr count = minimum(half.size(-1), length / 2 + 1);
  const Value kept = widen(slice(half, half.rank() - 1, 0, count));
  const Value bins = positions_along(builder, count);
  return select(equal(bins, 0.0) | equal(bins * 2.0, index_scalar(builder, length)), kept,
                kept * 2.0);
}

}  // namespace sessile::ops
