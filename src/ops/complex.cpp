#include "ops/complex.h"

#include <cmath>

#include "ops/elementwise.h"
#include "ops/fourier.h"
#include "ops/movement.h"
#include "ops/special.h"

namespace sessile::ops {

Complex Complex::of_pairs(const Value& pairs) {
  return {take(pairs, pairs.rank() - 1, 0), take(pairs, pairs.rank() - 1, 1)};
}

Value Complex::pairs() const {
  const int last = real.rank();
  return concatenate({unsqueeze(real, {last}), unsqueeze(imaginary, {last})}, last);
}

Value length_of(const Complex& z) {
  const Value x = absolute(z.real);
  const Value y = absolute(z.imaginary);
  const Value larger = maximum(x, y);
  const Value ratio = select(equal(x, y), scalar_like(x, 1), minimum(x, y) / larger);
  return select(equal(x, HUGE_VAL) | equal(y, HUGE_VAL), scalar_like(x, HUGE_VAL),
                larger * square_root(ratio * ratio + 1.0));
}

// Smith's method: the divisor is scaled by its larger part.
Complex quotient(const Complex& a, const Complex& b) {
  const Value is_steep = less(absolute(b.real), absolute(b.imaginary));
  const Value larger = select(is_steep, b.imaginary, b.real);
  const Value smaller = select(is_steep, b.real, b.imaginary);
  const Value ratio = select(~equal(larger, 0.0), smaller / larger, 0.0);
  const Value size = larger + smaller * ratio;
  const Value first = select(is_steep, a.imaginary, a.real);
  const Value second = select(is_steep, a.real, a.imaginary);
  const Value other = (second - first * ratio) / size;
  return {(first + second * ratio) / size, select(is_steep, -other, other)};
}

Complex exponential_of(const Complex& z) {
  const Value size = exponential(z.real);
  const Value sine = map(Operation::sine, {z.imaginary});
  return {size * map(Operation::cosine, {z.imaginary}),
          select(equal(z.imaginary, 0.0), z.imaginary, size * sine)};
}

Complex logarithm_of(const Complex& z) {
  return {logarithm(length_of(z)), angle(z.imaginary, z.real)};
}

Complex root_of(const Complex& z) {
  const Value larger = square_root(length_of(z) * 0.5 + absolute(z.real) * 0.5);
  const Value smaller = select(~equal(larger, 0.0), absolute(z.imaginary) / (larger * 2.0), 0.0);
  const Value is_left = less(z.real, 0.0);
  const Value height = select(is_left, larger, smaller);
  // The reciprocal has the sign of a zero too.
  const Value is_below = less(z.imaginary, 0.0) | less(1.0 / z.imaginary, 0.0);
  return {select(is_left, smaller, larger), select(is_below, -height, height)};
}

Complex fourier_transform(const Complex& input, const std::vector<int>& axes, const Shape& lengths,
                          bool is_inverse, bool is_half) {
  const int rank = input.real.rank();
  Value signal = input.imaginary ? input.pairs() : unsqueeze(input.real, {rank});
  // The last axis goes first where it is halved, and last where it is restored.
  for (size_t step = 0; step < axes.size(); ++step) {
    const size_t position = is_inverse ? step : axes.size() - 1 - step;
    const Expr& length = lengths[position];
    const bool is_halved = is_half && position + 1 == axes.size();
    Value rows = move_axis(signal, axes[position], -1);
    if (is_halved && is_inverse) rows = with_mirror_images(rows, length);
    rows = cast(fourier_transform(rows, length, is_inverse), input.real.element());
    if (is_halved && !is_inverse) rows = slice(rows, rank, 0, minimum(length / 2 + 1, length));
    signal = move_axis(rows, -1, axes[position]);
  }
  return Complex::of_pairs(signal);
}

}  // namespace sessile::ops
