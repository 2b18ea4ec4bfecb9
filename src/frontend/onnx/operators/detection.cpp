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

Value count_of(const Value& flags, const std::vector<int>& axes) {
  return sum(cast(flags, ElementType::int64), axes, false);
}

/// NaNs are equal, and come last.
Value precedes(const Value& left, const Value& right) {
  return less(left, right) | (equal(left, left) & ~equal(right, right));
}

/// The positions of a list in ascending order, with ties in their own.
Value ascending(const Value& keys) {
  const auto ordering = [](const auto& left, const auto& right, const auto& /*invariants*/) {
    return precedes(left[0], right[0]);
  };
  return sort({keys, positions_along(keys.builder(), keys.size(0))}, 0, ordering)[1];
}

/// For each row, how many others come before it in the order of a dictionary.
Value ranks_of(const Value& rows) {
  const Value left = unsqueeze(rows, {0});
  const Value right = unsqueeze(rows, {1});
  const auto first = [&](const Value& holds) {
    return reduce(Operation::minimum,
                  select(holds, positions_along(rows.builder(), rows.size(1)),
                         index_scalar(rows.builder(), rows.size(1))),
                  {2}, false);
  };
  return count_of(less(first(precedes(left, right)), first(precedes(right, left))), {1});
}

Operands unique(Call& call) {
  Builder& builder = call.builder();
  const Value input = call.has("axis")
                          ? call.input(0)
                          : reshape(call.input(0), {element_count(call.input(0).shape())});
  const int axis = call.axis(input.rank(), 0);
  const Expr& count = input.size(axis);
  const Value numbers =
      input.element() == ElementType::boolean ? cast(input, ElementType::uint8) : input;
  const Value rows = move_axis(numbers, axis, 0);
  const Value keys = rows.rank() == 1
                         ? rows
                         : ranks_of(reshape(rows, {count, element_count(part(rows.shape(), 1))}));
  const Value order = ascending(keys);
  const Value places = positions_along(builder, count);
  const Value sorted = gather(keys, order, 0);
  const Value is_new =
      equal(places, 0.0) | precedes(gather(sorted, maximum(places - 1.0, 0.0), 0), sorted);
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

/// One trip for each box, from the best on, and all classes at once.
Value suppress(Call& call) {
  Builder& builder = call.builder();
  const Value scores = call.input(1);
  if (scores.rank() != 3) fail("expected scores of rank 3, found {}", describe(scores));
  const Shape& shape = scores.shape();
  const Value boxes = conform(call.input(0), {shape[0], shape[2], 4}, "the boxes");
  const auto setting = [&](int position, const Value& otherwise) {
    return call.optional_input(position) ? as_scalar(call.input(position)) : otherwise;
  };
  const Value order = top_positions(scores, 2, shape[2], true);
  const auto column = [&](int position) {
    return gather_elements(broadcast_to(unsqueeze(take(boxes, 2, position), {1}), shape), order, 2);
  };
  std::vector<Value> invariants = {setting(2, index_scalar(builder, 0)),
                                   setting(3, scalar_like(scores, 0))};
  const bool is_centred = call.flag("center_point_box");
  for (const int side : {0, 1}) {
    const Value first = is_centred ? column(side) - column(side + 2) / 2.0 : column(side);
    const Value second = is_centred ? column(side) + column(side + 2) / 2.0 : column(side + 2);
    invariants.push_back(minimum(first, second));
    invariants.push_back(maximum(first, second));
  }
  const auto trip = [](Builder& inner, const std::vector<Value>& arguments) {
    const Value& position = arguments[0];
    const Value& alive = arguments[1];
    const Value& taken = arguments[2];
    const auto own = [&](const Value& all) { return unsqueeze(gather(all, position, 2), {2}); };
    const auto overlap = [&](size_t low) {
      return maximum(minimum(own(arguments[low + 1]), arguments[low + 1]) -
                         maximum(own(arguments[low]), arguments[low]),
                     0.0);
    };
    const Value areas = (arguments[6] - arguments[5]) * (arguments[8] - arguments[7]);
    const Value shared = overlap(5) * overlap(7);
    const Value keeps = own(alive) & less(taken, arguments[3]);
    const Value next =
        alive & ~(keeps & less(arguments[4], shared / (areas + own(areas) - shared)));
    return std::vector{boolean_scalar(inner, true), next, taken + cast(keeps, ElementType::int64),
                       squeeze(keeps, {2})};
  };
  const Value alive = call.optional_input(4)
                          ? less(setting(4, {}), gather_elements(scores, order, 2))
                          : broadcast_to(boolean_scalar(builder, true), shape);
  const Value none = broadcast_to(index_scalar(builder, 0), {shape[0], shape[1], 1});
  const Value kept =
      repeat(index_scalar(builder, shape[2]), {}, {alive, none}, invariants, trip)[2];
  const Value chosen = true_positions(reshape(move_axis(kept, 0, 2), {element_count(shape)}));
  const auto at_chosen = [&](const Value& all) {
    return unsqueeze(gather(reshape(broadcast_to(all, shape), {element_count(shape)}), chosen, 0),
                     {1});
  };
  return concatenate({at_chosen(positions_along(builder, shape[0], 0, 3)),
                      at_chosen(positions_along(builder, shape[1], 1, 3)), at_chosen(order)},
                     1);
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

/// The axes are [region, channel, row, column, sample's row, sample's column].
Value align_regions(Call& call) {
  constexpr int kRank = 6;
  Builder& builder = call.builder();
  const Value images = call.input(0);
  if (images.rank() != 4) fail("expected images of rank 4, found {}", describe(images));
  const Value regions = conform(widen(call.input(1)), {call.input(2).size(0), 4}, "the regions");
  const bool is_shifted =
      call.opset() >= 16 && call.choose<bool>("coordinate_transformation_mode",
                                              {{"half_pixel", true}, {"output_half_pixel", false}});
  const auto real = [&](const Value& value) { return cast(value, regions.element()); };
  std::vector<Value> places;
  Value is_sampled = boolean_scalar(builder, true);
  Value is_inside = is_sampled;
  Value count = scalar_like(regions, 1);
  for (const int side : {0, 1}) {
    const auto edge = [&](int position) {
      return along_axis(take(regions, 1, position), 0, kRank) * call.real("spatial_scale", 1);
    };
    const int64_t cells = call.integer(side == 0 ? "output_height" : "output_width", 1);
    const Value length = edge(3 - side) - edge(1 - side);
    const Value cell = (is_shifted ? length : maximum(length, 1.0)) / static_cast<double>(cells);
    const int64_t ratio = call.integer("sampling_ratio", 0);
    const Value samples = ratio > 0 ? scalar_like(regions, static_cast<double>(ratio))
                                    : map(Operation::ceiling, {cell});
    const Expr most =
        ratio > 0
            ? ratio
            : sizes_of(reshape(maximum(reduce(Operation::maximum, cast(samples, ElementType::int64),
                                              axis_range(0, kRank), false),
                                       1.0),
                               {1}))[0];
    const Value sample = real(positions_along(builder, most, 4 + side, kRank));
    const Value place =
        edge(1 - side) - (is_shifted ? 0.5 : 0) +
        (real(positions_along(builder, cells, 2 + side, kRank)) + (sample + 0.5) / samples) * cell;
    const Value size = real(index_scalar(builder, images.size(2 + side)));
    is_sampled = is_sampled & less(sample, samples);
    is_inside = is_inside & ~less(place, -1.0) & ~less(size, place);
    places.push_back(minimum(maximum(place, 0.0), size - 1.0));
    count = count * maximum(samples, 1.0);
  }
  const Operation pooling =
      call.choose<Operation>("mode", {{"avg", Operation::add}, {"max", Operation::maximum}});
  Value values;
  for (const Value& term :
       neighbours(images, along_axis(call.input(2), 0, kRank),
                  positions_along(builder, images.size(1), 1, kRank), places[0], places[1]))
    values = values ? map(pooling, {values, term}) : term;
  values = select(is_sampled, select(is_inside, values, 0.0),
                  scalar(builder, identity_of(pooling, values.element())));
  const Value pooled = reduce(pooling, values, {4, 5}, true);
  const Value result = pooling == Operation::add
                           ? pooled / count
                           : select(reduce(Operation::maximum,
                                           broadcast_to(is_sampled, values.shape()), {4, 5}, true),
                                    pooled, 0.0);
  return cast(squeeze(result, {4, 5}), images.element());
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
  registry.add("RoiAlign", align_regions);
  registry.add("NonMaxSuppression", suppress);
  registry.add_general("Unique", unique);
}

}  // namespace sessile::onnx
