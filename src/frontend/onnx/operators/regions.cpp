// Pools over regions of images. Each cell of a result reduces a grid of pixels, whose rows and
// columns come from two small tables.

#include <algorithm>
#include <array>
#include <limits>

#include "frontend/onnx/registry.h"
#include "ops/control_flow.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"
#include "ops/special.h"

namespace sessile::onnx {
namespace {

using namespace ops;

/// The pixels that cells read along one side, as tensors that broadcast to [region, cell, tap].
struct Taps {
  Value positions;
  Value is_inside;
  /// Optional.
  Value weights;
};

/// Makes the taps of a side from the regions' first and last coordinates, as [region, 1, 1].
using Sampler = std::function<Taps(const Value& first, const Value& last, int side)>;

/// Images are [image, row, column, channel], and the result is [region, row, column, channel]. A
/// tap outside the image gives `outside`.
Value pool_pixels(const Value& images, const Value& regions, const Value& owners,
                  const Sampler& sampler, Operation pooling, double outside) {
  constexpr int kRank = 6;
  Builder& builder = images.builder();
  Shape shape = {regions.size(0), 1, 1, images.size(3), 1, 1};
  std::vector<Taps> sides;
  std::vector<Place> places = {{0, along_axis(owners, 0, kRank), images.size(0) - 1, true}};
  for (const int side : {0, 1}) {
    const auto edge = [&](int position) { return along_axis(take(regions, 1, position), 0, 3); };
    Taps& taps = sides.emplace_back(sampler(edge(1 - side), edge(3 - side), side));
    shape[1 + side] = taps.is_inside.size(1);
    shape[4 + side] = taps.is_inside.size(2);
    for (Value* table : {&taps.positions, &taps.is_inside, &taps.weights}) {
      if (*table) *table = unsqueeze(*table, {2 - side, 3, 5 - side});
    }
    places.push_back({0, taps.positions, images.size(1 + side) - 1});
  }
  places.push_back({axis_variables(shape)[3]});
  Value terms = gather_window(images, shape, places);
  if (sides[0].weights) terms = terms * (sides[0].weights * sides[1].weights);
  for (const Taps& taps : sides) terms = select(taps.is_inside, terms, outside);
  const Value pooled = reduce(pooling, terms, {4, 5}, false);
  // Only a maximum can see that a cell has no pixel.
  if (pooling == Operation::add) return pooled;
  Value has_pixel = boolean_scalar(builder, true);
  for (const Taps& taps : sides)
    has_pixel = has_pixel & reduce(Operation::maximum, taps.is_inside, {4, 5}, false);
  return select(has_pixel, pooled, 0.0);
}

/// Where the number of taps follows from a region's size, they are pooled one at a time, so that a
/// large one does not slow the others.
Value pool_regions(const Value& given, const Value& regions, const Value& owners,
                   const Sampler& sampler, bool are_alike, Operation pooling, double outside) {
  const Value images = move_axis(widen(given), 1, 3);
  const auto one_region = [&](Builder& inner, const std::vector<Value>& arguments) {
    const Value trip = unsqueeze(arguments[0], {0});
    const Value pooled = pool_pixels(arguments[1], gather(arguments[2], trip, 0),
                                     gather(arguments[3], trip, 0), sampler, pooling, outside);
    return std::vector{boolean_scalar(inner, true), squeeze(pooled, {0})};
  };
  const Value pooled = are_alike ? pool_pixels(images, regions, owners, sampler, pooling, outside)
                                 : repeat(index_scalar(given.builder(), regions.size(0)), {}, {},
                                          {images, regions, owners}, one_region)[0];
  return cast(move_axis(pooled, 3, 1), given.element());
}

Value images_of(Call& call) {
  const Value images = call.input(0);
  if (images.rank() != 4) fail("expected images of rank 4, found {}", describe(images));
  expect_float(images);
  return images;
}

Expr largest_of(const Value& counts) {
  const Value largest = reduce(Operation::maximum, counts, {0, 1, 2}, false);
  return sizes_of(maximum(cast(largest, ElementType::int64), 0.0))[0];
}

Value align_regions(Call& call) {
  const Value images = images_of(call);
  const Value owners = call.input(2);
  const Value regions = conform(widen(call.input(1)), {owners.size(0), 4}, "the regions") *
                        call.real("spatial_scale", 1);
  const bool is_shifted =
      call.opset() >= 16 && call.choose<bool>("coordinate_transformation_mode",
                                              {{"half_pixel", true}, {"output_half_pixel", false}});
  const Operation pooling =
      call.choose<Operation>("mode", {{"avg", Operation::add}, {"max", Operation::maximum}});
  const std::array cells = {call.integer("output_height", 1), call.integer("output_width", 1)};
  const int64_t ratio = call.integer("sampling_ratio", 0);
  if (std::ranges::min(cells) < 1) fail("expected a positive output_height and output_width");

  // Each sample has two taps: the pixels before and after it.
  const auto sampler = [&](const Value& first, const Value& last, int side) {
    Builder& builder = first.builder();
    const auto real = [&](const Value& value) { return cast(value, first.element()); };
    const Value cell =
        (is_shifted ? last - first : maximum(last - first, 1.0)) / static_cast<double>(cells[side]);
    const Value samples = ratio > 0 ? scalar_like(first, static_cast<double>(ratio))
                                    : map(Operation::ceiling, {cell});
    const Value tap = positions_along(builder, 2 * (ratio > 0 ? ratio : largest_of(samples)));
    const Value sample = real(tap / 2.0);
    const Value place =
        first - (is_shifted ? 0.5 : 0) +
        (real(positions_along(builder, cells[side], 0, 2)) + (sample + 0.5) / samples) * cell;
    const Value size = real(index_scalar(builder, images.size(2 + side)));
    const Value clamped = minimum(maximum(place, 0.0), size - 1.0);
    const Value pixel = floor(clamped) + (real(tap) - sample * 2.0);
    const Value weights = 1.0 - absolute(clamped - pixel);
    return Taps{cast(pixel, ElementType::int64),
                ~less(place, -1.0) & ~less(size, place) & less(pixel, size),
                pooling == Operation::add ? weights / samples : weights};
  };
  return pool_regions(images, regions, owners, sampler, ratio > 0, pooling, 0);
}

Value max_of_regions(Call& call) {
  const Value images = images_of(call);
  const Value given = conform(widen(call.input(1)), {call.input(1).size(0), 5}, "the regions");
  const std::vector<int64_t> cells = call.integers("pooled_shape");
  if (cells.size() != 2 || std::ranges::min(cells) < 1)
    fail("expected two positive sizes for pooled_shape");
  const Value regions = round_away(slice(given, 1, 1, 4) * call.real("spatial_scale", 1));

  const auto sampler = [&](const Value& first, const Value& last, int side) {
    Builder& builder = first.builder();
    const auto real = [&](const Value& value) { return cast(value, first.element()); };
    const Value cell = maximum(last - first + 1.0, 1.0) / static_cast<double>(cells[side]);
    const Value number = real(positions_along(builder, cells[side], 0, 2));
    const Value begin = maximum(floor(number * cell) + first, 0.0);
    const Value end = minimum(map(Operation::ceiling, {(number + 1.0) * cell}) + first,
                              real(index_scalar(builder, images.size(2 + side))));
    const Value pixel = begin + real(positions_along(builder, largest_of(end - begin)));
    return Taps{cast(pixel, ElementType::int64), less(pixel, end), {}};
  };
  return pool_regions(images, regions, cast(take(given, 1, 0), ElementType::int64), sampler, false,
                      Operation::maximum, -std::numeric_limits<double>::infinity());
}

}  // namespace

void add_regions(Registry& registry) {
  registry.add("MaxRoiPool", max_of_regions);
  registry.add("RoiAlign", align_regions);
}

}  // namespace sessile::onnx
