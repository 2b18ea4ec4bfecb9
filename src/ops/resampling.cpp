#include "ops/resampling.h"

#include <cmath>

#include "base/error.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::ops {
namespace {

struct Tap {
  Value position;
  Value weight;
  /// Nothing if it always is. A weight of zero would not hide an infinity or a NaN.
  Value is_inside;
};

Value reflect(const Value& position, const Value& lowest, const Value& highest) {
  const Value range = highest - lowest;
  const Value phase = floor_remainder(position - lowest, range * 2.0);
  return select(less(0.0, range), highest - absolute(phase - range), lowest);
}

/// The taps along one axis of a grid sample, with int64 positions inside the axis.
std::vector<Tap> grid_taps(const Value& coordinate, const Expr& extent, Interpolation interpolation,
                           Border border, bool align_corners) {
  const Value size = cast(index_scalar(coordinate.builder(), extent), coordinate.element());
  const Value last = size - 1.0;
  const double margin = align_corners ? 0 : 0.5;
  const auto confine = [&](Value position) {
    if (border == Border::reflect)
      position = reflect(position, scalar_like(size, -margin), last + margin);
    return minimum(maximum(position, 0.0), last);
  };
  Value centre =
      align_corners ? (coordinate + 1.0) * 0.5 * last : ((coordinate + 1.0) * size - 1.0) * 0.5;
  if (border != Border::zeros && interpolation != Interpolation::cubic) centre = confine(centre);
  const Filter filter{interpolation};
  const bool is_nearest = interpolation == Interpolation::nearest;
  const int64_t count = is_nearest ? 1 : filter.taps().offset();
  std::vector<Tap> taps;
  for (int64_t tap = 0; tap < count; ++tap) {
    const int64_t offset = tap + 1 - count / 2;
    const Value position = is_nearest ? round(centre) : floor(centre) + static_cast<double>(offset);
    const Value inside = confine(position);
    const Value weight = is_nearest ? scalar_like(centre, 1) : filter.weight(position - centre);
    taps.push_back({cast(inside, ElementType::int64), weight,
                    border == Border::zeros ? equal(inside, position) : Value()});
  }
  return taps;
}

}  // namespace

Expr Filter::taps() const {
  const int reach = interpolation == Interpolation::cubic ? 2 : 1;
  if (!stretch) return 2 * reach;
  return 2 * sizes_of(cast(map(Operation::ceiling, {stretch * reach}), ElementType::int64))[0];
}

Value Filter::weight(const Value& distance) const {
  const Value x = stretch ? absolute(distance) / stretch : absolute(distance);
  if (interpolation == Interpolation::linear) return maximum(1.0 - x, 0.0);
  const double a = cubic_coefficient;
  const Value near = (x * (a + 2) - (a + 3)) * x * x + 1.0;
  const Value far = (((x - 5.0) * x + 8.0) * x - 4.0) * a;
  return select(less(x, 1.0), near, select(less(x, 2.0), far, 0.0));
}

Value interpolate(const Value& input, int axis, const Value& positions, const Filter& filter,
                  const Value& is_kept) {
  Builder& builder = input.builder();
  const Expr count = filter.taps();
  const Value offsets = index_tensor(builder, {count}, Expr::variable(0, count) + 1 - count / 2);
  const Value centres = unsqueeze(positions, {1});
  const Value places = floor(centres) + cast(offsets, positions.element());
  const Value last = cast(index_scalar(builder, input.size(axis) - 1), positions.element());
  const Value inside = minimum(maximum(places, 0.0), last);
  Value weights = filter.weight(places - centres);
  if (filter.drops_outside) weights = select(equal(inside, places), weights, 0.0);
  if (filter.drops_outside || filter.stretch) weights = weights / sum(weights, {1}, true);
  weights = cast(weights, input.element());

  const Value samples = gather(input, cast(inside, ElementType::int64), axis);
  constexpr int64_t kMostUnrolled = 4;
  if (count.constant().value_or(INT64_MAX) > kMostUnrolled) {
    const Shape spread = join(weights.shape(), Shape(input.rank() - axis - 1, 1));
    return sum(samples * reshape(weights, spread), {axis + 1}, false);
  }
  Value result;
  for (int64_t tap = 0; tap < count.offset(); ++tap) {
    const Value weight = along_axis(take(weights, 1, tap), axis, input.rank());
    Value term = take(samples, axis + 1, tap) * weight;
    if (is_kept) term = select(~(is_kept & equal(weight, 0.0)), term, 0.0);
    result = tap == 0 ? term : result + term;
  }
  return result;
}

Value sample_grid(const Value& input, const Value& grid, Interpolation interpolation, Border border,
                  bool align_corners) {
  const int rank = input.rank() - 2;
  if (rank < 1 || rank > 3 || grid.rank() != input.rank() || grid.size(-1) != rank) {
    fail("expected 1 to 3 spatial axes and a grid with as many coordinates, found {} and {}",
         describe(input), describe(grid));
  }
  expect_float(grid);
  Builder& builder = input.builder();
  const Value wide = is_float(input.element()) ? widen(input) : cast(input, ElementType::float64);
  std::vector<Tap> corners = {{index_scalar(builder, 0), scalar_like(wide, 1)}};
  for (int axis = 0; axis < rank; ++axis) {
    const Expr& extent = input.size(2 + axis);
    std::vector<Tap> next;
    for (const Tap& tap : grid_taps(take(widen(grid), rank + 1, rank - 1 - axis), extent,
                                    interpolation, border, align_corners)) {
      for (const Tap& corner : corners) {
        next.push_back({corner.position * index_scalar(builder, extent) + tap.position,
                        corner.weight * cast(tap.weight, wide.element()),
                        corner.is_inside ? corner.is_inside & tap.is_inside : tap.is_inside});
      }
    }
    corners = std::move(next);
  }
  const Shape flat = {input.size(0), input.size(1), element_count(part(input.shape(), 2))};
  const Value pixels = move_axis(reshape(wide, flat), 1, 2);
  Value result;
  for (const Tap& corner : corners) {
    Value term = gather_points(pixels, unsqueeze(corner.position, {rank + 1}), 1) *
                 unsqueeze(corner.weight, {corner.weight.rank()});
    if (corner.is_inside) term = select(unsqueeze(corner.is_inside, {rank + 1}), term, 0.0);
    result = result ? result + term : term;
  }
  return cast(move_axis(result, -1, 1), input.element());
}

}  // namespace sessile::ops
