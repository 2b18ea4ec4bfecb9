// Operators that choose among the elements of their input, or sample it where data says.

#include "frontend/onnx/registry.h"
#include "ops/contraction.h"
#include "ops/control_flow.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"
#include "ops/sorting.h"

namespace sessile::onnx {
namespace {

using namespace ops;

Value ascending(const Value& keys) { return top_positions(keys, 0, keys.size(0), false); }

/// The positions of a matrix's rows in the order of a dictionary, with ties in their own.
Value dictionary_order(const Value& rows) {
  if (rows.size(1) == 1) return ascending(take(rows, 1, 0));
  const auto by_column = [](Builder& inner, const std::vector<Value>& arguments) {
    const Value& order = arguments[1];
    const Value keys = gather(gather(arguments[2], arguments[0], 1), order, 0);
    return std::vector{boolean_scalar(inner, true), gather(order, ascending(keys), 0)};
  };
  Builder& builder = rows.builder();
  return repeat(index_scalar(builder, rows.size(1)), {}, {positions_along(builder, rows.size(0))},
                {reverse(rows, 1)}, by_column)[0];
}

Operands unique(Call& call) {
  Builder& builder = call.builder();
  const Value input = call.has("axis")
                          ? call.input(0)
                          : reshape(call.input(0), {element_count(call.input(0).shape())});
  const int axis = call.axis(input.rank(), 0);
  const Expr& count = input.size(axis);
  // NaNs are equal, and come last.
  const Value slices = sorting_keys(move_axis(input, axis, 0));
  const Value keys = reshape(slices, {count, element_count(part(slices.shape(), 1))});
  const Value order = dictionary_order(keys);
  const Value places = positions_along(builder, count);
  const Value sorted = gather(keys, order, 0);
  const Value differs = ~equal(gather(sorted, maximum(places - 1.0, 0.0), 0), sorted);
  const Value is_new = equal(places, 0.0) | reduce(Operation::maximum, differs, {1}, false);
  const Value starts = true_positions(is_new);
  const Value ends =
      slice(concatenate({starts, index_list(builder, {count})}, 0), 0, 1, starts.size(0));
  Value firsts = gather(order, starts, 0);
  Value counts = ends - starts;
  Value groups = scatter_elements(
      places, order, scan(Operation::add, cast(is_new, ElementType::int64), 0) - 1.0, 0, {});
  if (!call.flag("sorted", true)) {
    const Value arrival = ascending(firsts);
    const Value numbering = positions_along(builder, starts.size(0));
    groups = gather(scatter_elements(numbering, arrival, numbering, 0, {}), groups, 0);
    firsts = gather(firsts, arrival, 0);
    counts = gather(counts, arrival, 0);
  }
  return {gather(input, firsts, axis), firsts, groups, counts};
}

/// The four weighted neighbours of points in [batch, channels, height, width]. All the rest
/// broadcast together, and a neighbour outside the image is zero.
std::vector<Value> neighbours(const Value& images, const Value& image, const Value& channel,
                              const Value& y, const Value& x) {
  Builder& builder = images.builder();
  const Value flat = reshape(widen(images), {element_count(images.shape())});
  const auto size = [&](int axis) { return index_scalar(builder, images.size(axis)); };
  std::vector<Value> terms;
  for (const int corner : {0, 1, 2, 3}) {
    Value position = map(Operation::checked_index, {image, size(0)}) * size(1) + channel;
    Value weight;
    Value is_inside = boolean_scalar(builder, true);
    for (const int axis : {2, 3}) {
      const Value& real = axis == 2 ? y : x;
      const Value near = floor(real) + (corner >> (3 - axis) & 1);
      const Value index = cast(near, ElementType::int64);
      const Value share = 1.0 - absolute(real - near);
      is_inside = is_inside & ~less(index, 0.0) & less(index, size(axis));
      position = position * size(axis) + maximum(minimum(index, size(axis) - 1.0), 0.0);
      weight = weight ? weight * share : share;
    }
    terms.push_back(select(is_inside, gather(flat, position, 0) * weight, 0.0));
  }
  return terms;
}

/// The axes are [image, offset group, channel in it, tap's row, tap's column, row, column].
Value deformable_convolution(Call& call) {
  constexpr int kRank = 7;
  Builder& builder = call.builder();
  const Value images = call.input(0);
  const Value weights = call.input(1);
  const Value offsets = widen(call.input(2));
  if (images.rank() != 4 || weights.rank() != 4 || offsets.rank() != 4)
    fail("only two spatial axes are supported");
  call.ignore({"kernel_shape"});
  const int64_t groups = call.integer("group", 1);
  const int64_t offset_groups = call.integer("offset_group", 1);
  const std::vector<int64_t> strides = call.integers("strides", {{1, 1}});
  const std::vector<int64_t> dilations = call.integers("dilations", {{1, 1}});
  const std::vector<int64_t> pads = call.integers("pads", {{0, 0, 0, 0}});
  if (std::min(groups, offset_groups) < 1 || strides.size() != 2 || dilations.size() != 2 ||
      pads.size() != 4)
    fail("expected positive groups, two strides, two dilations and four pads");
  const Shape taps = {images.size(0), offset_groups, 1, weights.size(2), weights.size(3)};
  const Shape grid = part(offsets.shape(), 2);
  std::vector<Value> places;
  for (const int side : {0, 1}) {
    const Value usual = positions_along(builder, grid[side], 5 + side, kRank) *
                            index_scalar(builder, strides[side]) +
                        positions_along(builder, taps[3 + side], 3 + side, kRank) *
                            index_scalar(builder, dilations[side]) -
                        index_scalar(builder, pads[side]);
    places.push_back(cast(usual, offsets.element()) +
                     take(reshape(offsets, join(join(taps, {2}), grid)), 5, side));
  }
  const Expr shared = images.size(1) / offset_groups;
  const Value channels =
      positions_along(builder, offset_groups, 1, kRank) * index_scalar(builder, shared) +
      positions_along(builder, shared, 2, kRank);
  const std::vector<Value> terms = neighbours(
      images, positions_along(builder, images.size(0), 0, kRank), channels, places[0], places[1]);
  Value patches = terms[0] + terms[1] + terms[2] + terms[3];
  if (const Value mask = call.optional_input(4))
    patches = patches * reshape(widen(mask), join(taps, grid));
  const Expr depth = element_count(part(weights.shape(), 1));
  Value result =
      matrix_product(reshape(widen(weights), {groups, weights.size(0) / groups, depth}),
                     reshape(patches, {images.size(0), groups, depth, element_count(grid)}));
  result = reshape(result, join({images.size(0), weights.size(0)}, grid));
  if (const Value bias = call.optional_input(3)) result = result + along_axis(widen(bias), 1, 4);
  return cast(result, images.element());
}

}  // namespace

void add_detection(Registry& registry) {
  registry.add("DeformConv", deformable_convolution);
  registry.add_general("Unique", unique);
}

}  // namespace sessile::onnx
