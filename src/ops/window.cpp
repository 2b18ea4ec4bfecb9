#include "ops/window.h"

#include "base/error.h"
#include "ops/contraction.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::ops {
namespace {

int rank_of(const Window& window) { return static_cast<int>(window.size()); }

Shape taps_of(const Window& window) {
  Shape taps;
  for (const WindowAxis& axis : window) taps.push_back(axis.size);
  return taps;
}

void check_rank(const Value& input, const Window& window) {
  if (input.rank() != rank_of(window) + 2) {
    fail("expected a tensor of rank {} for {} spatial axes, found {}", window.size() + 2,
         window.size(), describe(input));
  }
}

/// How many places the window has along each axis.
Shape positions_of(const Value& input, const Window& window) {
  check_rank(input, window);
  Shape positions;
  for (const WindowAxis& axis : window) {
    const Expr& size = input.size(2 + static_cast<int>(positions.size()));
    const Expr slack = size + axis.before + axis.after - axis.span();
    Expr count = slack / axis.stride + 1;
    if (axis.round_up) {
      count = ceiling_divide(slack, axis.stride) + 1;
      if (!is_nonnegative(axis.span() - axis.after - axis.stride)) {
        count = count - 1 + is_less((count - 1) * axis.stride, size + axis.before);
      }
    }
    input.builder().require(
        count - minimum(size, 1),
        fmt::format("a window of {} does not fit in the padded size {}", to_string(axis.span()),
                    to_string(size + axis.before + axis.after)));
    positions.push_back(maximum(count, 0));
  }
  return positions;
}

/// The view of `input` whose first two coordinates are `leading`, and whose others slide.
Value slide(const Value& input, const Window& window, const Shape& shape, Coordinates leading,
            const Coordinates& positions, const Coordinates& taps, const Value& fill) {
  Guard guard;
  for (int spatial = 0; spatial < rank_of(window); ++spatial) {
    const WindowAxis& axis = window[spatial];
    const Expr place =
        positions[spatial] * axis.stride + taps[spatial] * axis.dilation - axis.before;
    if (axis.before != 0) guard.push_back(place);
    if (axis.after != 0 || axis.round_up) guard.push_back(input.size(2 + spatial) - 1 - place);
    leading.push_back(place);
  }
  return guarded_view(input, shape, guard, std::move(leading), fill);
}

std::vector<int> tap_axes(const Window& window) {
  return axis_range(2 + rank_of(window), 2 + 2 * rank_of(window));
}

Expr per_group(Builder& builder, const Expr& channels, int64_t groups) {
  if (groups < 1) fail("expected at least one group, found {}", groups);
  builder.require(-(channels % groups), fmt::format("{} channels do not divide into {} groups",
                                                    to_string(channels), groups));
  return channels / groups;
}

void check_weights(const Value& input, const Value& weights, const Window& window) {
  check_rank(input, window);
  if (weights.rank() != input.rank() || weights.element() != input.element()) {
    fail("the weights {} do not fit the input {}", describe(weights), describe(input));
  }
}

/// The axes [batch, group, output in group] of a convolution, without the group if there is one.
struct ChannelAxes {
  Shape shape;
  Expr batch;
  Expr group;
  Expr output;

  ChannelAxes(const Expr& batch_size, int64_t groups, const Expr& outputs)
      : shape(groups == 1 ? Shape{batch_size, outputs} : Shape{batch_size, groups, outputs}),
        batch(Expr::variable(0, batch_size)),
        group(Expr::variable(1, groups)),
        output(Expr::variable(rank() - 1, outputs)) {}

  int rank() const { return static_cast<int>(shape.size()); }
};

/// Neighbouring phases of one axis of a transposed convolution, which meet equally many taps.
struct Phases {
  int64_t first = 0;
  int64_t count = 1;
  Expr taps;
};

std::vector<Phases> phases_of(const WindowAxis& axis) {
  if (axis.stride == 1) return {{0, 1, axis.size}};
  const Expr most = ceiling_divide(axis.span(), axis.stride);
  const int64_t longer = (axis.span() % axis.stride).constant().value_or(0);
  if (longer == 0 || axis.dilation != 1) return {{0, axis.stride, most}};
  return {{0, longer, most}, {longer, axis.stride - longer, most - 1}};
}

/// The sums for the chosen phases of the first axes and all phases of the others, as [channel
/// axes..., phases..., steps...].
Value sum_phases(const Value& input, const Value& weights, const Window& window,
                 const ChannelAxes& channels, const Expr& inputs, const Shape& steps,
                 const std::vector<Phases>& chosen) {
  const int rank = rank_of(window);
  if (std::ssize(chosen) < rank) {
    std::vector<Value> parts;
    for (const Phases& phases : phases_of(window[chosen.size()])) {
      std::vector<Phases> more = chosen;
      more.push_back(phases);
      parts.push_back(sum_phases(input, weights, window, channels, inputs, steps, more));
    }
    return parts.size() == 1
               ? parts[0]
               : concatenate(parts, channels.rank() + static_cast<int>(chosen.size()));
  }
  Shape result = channels.shape;
  Shape reduced = {inputs};
  for (const Phases& phases : chosen) {
    result.emplace_back(phases.count);
    reduced.push_back(phases.taps);
  }
  result = join(result, steps);
  const Value zero = scalar_like(input, 0);
  if (element_count(reduced) == 0) return broadcast_to(zero, result);

  const Shape shape = join(result, reduced);
  const Coordinates point = axis_variables(shape);
  const Expr channel = channels.group * inputs + point[result.size()];
  Coordinates in_input = {channels.batch, channel};
  Coordinates in_weights = {channel, channels.output};
  Guard input_guard;
  Guard weights_guard;
  for (int spatial = 0; spatial < rank; ++spatial) {
    const WindowAxis& axis = window[spatial];
    const Expr phase = point[channels.rank() + spatial] + chosen[spatial].first;
    const Expr step = point[channels.rank() + rank + spatial] + axis.before / axis.stride;
    const Expr& tap = point[result.size() + 1 + spatial];
    const Expr place = step - (axis.stride == 1 ? tap * axis.dilation : tap);
    in_input.push_back(place);
    input_guard = join(input_guard, {place, input.size(2 + spatial) - 1 - place});
    const Expr offset = axis.stride == 1 ? tap * axis.dilation : phase + tap * axis.stride;
    in_weights.push_back(offset / axis.dilation);
    weights_guard = join(weights_guard, {axis.span() - 1 - offset, -(offset % axis.dilation)});
  }
  // Where a tap is still missing, its zero must not meet an infinity or a NaN.
  return contract(guarded_view(input, shape, join(input_guard, weights_guard), in_input, zero),
                  guarded_view(weights, shape, weights_guard, in_weights, zero), rank + 1);
}

}  // namespace

Value windows(const Value& input, const Window& window, const Value& fill) {
  const Shape positions = positions_of(input, window);
  const Shape shape = join(join(part(input.shape(), 0, 2), positions), taps_of(window));
  const Coordinates point = axis_variables(shape);
  return slide(input, window, shape, part(point, 0, 2), part(point, 2), part(point, input.rank()),
               fill);
}

Value convolve(const Value& input, const Value& weights, const Window& window, int64_t groups) {
  check_weights(input, weights, window);
  Builder& builder = input.builder();
  const Expr outputs = per_group(builder, weights.size(0), groups);
  const Expr& inputs = weights.size(1);
  builder.unify(input.size(1), inputs * groups,
                "the channels of the input and those that the weights expect");
  const Shape positions = positions_of(input, window);
  const ChannelAxes channels(input.size(0), groups, outputs);
  const Shape shape = join(join(channels.shape, positions), join({inputs}, taps_of(window)));

  const Coordinates point = axis_variables(shape);
  const int first_reduced = channels.rank() + rank_of(window);
  const Expr& channel = point[first_reduced];
  const Coordinates taps = part(point, first_reduced + 1);
  const Value wide = to_accumulator(input);
  const Value patches =
      slide(wide, window, shape, {channels.batch, channels.group * inputs + channel},
            part(point, channels.rank()), taps, scalar_like(wide, 0));
  const Value filters =
      plain_view(to_accumulator(weights), shape,
                 join({channels.group * outputs + channels.output, channel}, taps));
  return reshape(contract(patches, filters, rank_of(window) + 1),
                 join({input.size(0), weights.size(0)}, positions));
}

// Output position `stride * step + phase` only meets every `stride`th tap, from `phase` on. So this
// is a plain convolution for each phase, and no products with inserted zeros are computed.
Value convolve_transposed(const Value& input, const Value& weights, const Window& window,
                          int64_t groups) {
  check_weights(input, weights, window);
  Builder& builder = input.builder();
  builder.unify(input.size(1), weights.size(0),
                "the channels of the input and those that the weights expect");
  const Expr inputs = per_group(builder, weights.size(0), groups);
  const ChannelAxes channels(input.size(0), groups, weights.size(1));
  const int rank = rank_of(window);
  Shape sizes;
  Shape steps;
  for (int spatial = 0; spatial < rank; ++spatial) {
    const WindowAxis& axis = window[spatial];
    const Expr size =
        (input.size(2 + spatial) - 1) * axis.stride + axis.span() - axis.before - axis.after;
    builder.require(size, fmt::format("the pads of axis {} exceed its output", 2 + spatial));
    sizes.push_back(maximum(size, 0));
    steps.push_back(ceiling_divide(sizes.back() + axis.before % axis.stride, axis.stride));
  }
  const Value sums = sum_phases(to_accumulator(input), to_accumulator(weights), window, channels,
                                inputs, steps, {});

  const Shape result_shape = join(channels.shape, sizes);
  const Coordinates result_point = axis_variables(result_shape);
  Coordinates in_phases = part(result_point, 0, channels.rank());
  Coordinates in_steps;
  for (int spatial = 0; spatial < rank; ++spatial) {
    const WindowAxis& axis = window[spatial];
    const Expr place = result_point[channels.rank() + spatial] + axis.before % axis.stride;
    in_phases.push_back(place % axis.stride);
    in_steps.push_back(place / axis.stride);
  }
  return reshape(view(sums, result_shape, join(in_phases, in_steps)),
                 join({input.size(0), weights.size(1) * groups}, sizes));
}

Value max_pool(const Value& input, const Window& window) {
  const Value wide = widen(input);
  const Value lowest = scalar(input.builder(), identity_of(Operation::maximum, wide.element()));
  return cast(reduce(Operation::maximum, windows(wide, window, lowest), tap_axes(window), false,
                     graph::Ties::first),
              input.element());
}

Value max_pool_positions(const Value& input, const Window& window, const Value& positions) {
  const Value none = scalar(input.builder(), identity_of(Operation::minimum, ElementType::int64));
  const Value values = windows(input, window, scalar_like(input, 0));
  const Value is_largest =
      equal(values, unsqueeze(max_pool(input, window), tap_axes(window))) | ~equal(values, values);
  return reduce(Operation::minimum, select(is_largest, windows(positions, window, none), none),
                tap_axes(window), false);
}

Value sum_pool(const Value& input, const Window& window) {
  return sum(windows(input, window, scalar_like(input, 0)), tap_axes(window), false);
}

Value average_pool(const Value& input, const Window& window, bool count_padding) {
  expect_float(input);
  const Value total = sum_pool(widen(input), window);
  const Shape positions = part(total.shape(), 2);
  const Coordinates point = axis_variables(positions);
  Value count = index_scalar(input.builder(), 1);
  for (int spatial = 0; spatial < rank_of(window); ++spatial) {
    const WindowAxis& axis = window[spatial];
    const Expr start = point[spatial] * axis.stride - axis.before;
    const Expr end = input.size(2 + spatial) + (count_padding ? axis.after : 0);
    const bool is_cut_at_end = axis.round_up || (!count_padding && axis.after != 0);
    const Expr first = count_padding ? 0 : maximum(ceiling_divide(-start, axis.dilation), 0);
    const Expr last =
        is_cut_at_end ? minimum(ceiling_divide(end - start, axis.dilation), axis.size) : axis.size;
    const Expr taps = last - first;
    count = count * index_tensor(input.builder(), taps.has_variables() ? positions : Shape{}, taps);
  }
  return cast(total / cast(count, total.element()), input.element());
}

}  // namespace sessile::ops
