#include <bit>
#include <limits>

#include "autodiff/gradient.h"
#include "frontend/aten/registry.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"
#include "ops/window.h"

namespace sessile::aten {
namespace {

using namespace ops;

Window window_of(Call& call, const Shape& sizes) {
  const auto rank = static_cast<int>(sizes.size());
  const auto list = [&](std::string_view name, int64_t otherwise) {
    return call.has(name) ? call.integers(name, rank) : std::vector<int64_t>(rank, otherwise);
  };
  const std::vector<int64_t> strides =
      list(call.integers("stride").empty() ? "kernel_size" : "stride", 1);
  const std::vector<int64_t> padding = list("padding", 0);
  const std::vector<int64_t> dilations = list("dilation", 1);
  const std::vector<int64_t> extra = list("output_padding", 0);
  Window window;
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t after = padding[axis] - (call.flag("transposed") ? extra[axis] : 0);
    window.push_back({sizes[axis], strides[axis], dilations[axis], padding[axis], after,
                      call.flag("ceil_mode")});
  }
  return window;
}

/// Of the input and the weights, without the bias.
Value convolved(Call& call, const Value& input, const Value& weights) {
  const Window window = window_of(call, part(weights.shape(), 2));
  return (call.flag("transposed") ? convolve_transposed : convolve)(input, weights, window,
                                                                    call.integer("groups"));
}

Value convolution(Call& call) {
  const Value result = convolved(call, call.tensor("input"), call.tensor("weight"));
  return call.has("bias")
             ? result + along_axis(call.operand("bias", result.element()), 1, result.rank())
             : result;
}

Values convolution_gradients(Call& call) {
  call.ignore({"bias_sizes", "output_mask"});
  const Value cotangent = widen(call.tensor("grad_output"));
  const Value input = widen(call.tensor("input"));
  const Value weights = widen(call.tensor("weight"));
  std::vector<int> others = axis_range(0, cotangent.rank());
  others.erase(others.begin() + 1);
  return {autodiff::pull_back(
              input, {weights},
              [&](const Values& given) { return convolved(call, given[0], given[1]); }, cotangent),
          autodiff::pull_back(
              weights, {input},
              [&](const Values& given) { return convolved(call, given[1], given[0]); }, cotangent),
          sum(cotangent, others, false)};
}

/// With a batch axis, which the caller may leave out.
Value batched(const Value& input, int rank) {
  return input.rank() == rank + 1 ? unsqueeze(input, {0}) : input;
}

Window pooling_window(Call& call, int rank) {
  const std::vector<int64_t> sizes = call.integers("kernel_size", rank);
  return window_of(call, Shape(sizes.begin(), sizes.end()));
}

Value positions_in_image(const Value& input) {
  const Shape image = part(input.shape(), 2);
  return broadcast_to(index_tensor(input.builder(), image, flatten(axis_variables(image), image)),
                      input.shape());
}

Values maximum_pool(Call& call, int rank) {
  const Value input = batched(call.tensor(), rank);
  const Window window = pooling_window(call, rank);
  return {max_pool(input, window), max_pool_positions(input, window, positions_in_image(input))};
}

Value maximum_pool_gradient(Call& call, int rank) {
  call.ignore({"self", "kernel_size", "stride", "padding", "dilation", "ceil_mode"});
  const int leading = static_cast<int>(call.shape().size()) - rank;
  const auto flat = [&](const Value& value) {
    return reshape(value, join(part(value.shape(), 0, leading),
                               {element_count(part(value.shape(), leading))}));
  };
  const Value cotangent = widen(call.tensor("grad_output"));
  const Value zeros = broadcast_to(scalar_like(cotangent, 0), call.shape());
  return reshape(scatter_elements(flat(zeros), flat(call.tensor("indices")), flat(cotangent),
                                  leading, Operation::add),
                 call.shape());
}

/// Where few windows overlap, each element asks them whether it was chosen. Unlike a scatter, that
/// fuses with the gradients around it.
Value windowed_maximum_gradient(Call& call, int rank) {
  constexpr int64_t kMostWindows = 4;
  const Window window = pooling_window(call, rank);
  Shape overlaps;
  for (const WindowAxis& axis : window)
    overlaps.push_back(ceiling_divide(axis.span(), axis.stride));
  const int64_t count = element_count(overlaps).offset();
  if (count > kMostWindows) return maximum_pool_gradient(call, rank);
  call.ignore({"self"});
  const Value cotangent = batched(widen(call.tensor("grad_output")), rank);
  const Value chosen = batched(call.tensor("indices"), rank);
  const Value zero = scalar_like(cotangent, 0);
  const Value positions = positions_in_image(batched(broadcast_to(zero, call.shape()), rank));
  const Shape shape = positions.shape();
  Value total;
  for (int64_t number = 0; number < count; ++number) {
    const Coordinates back = unflatten(number, overlaps);
    Coordinates at = axis_variables(shape);
    Guard guard;
    for (int axis = 0; axis < rank; ++axis) {
      Expr& place = at[2 + axis];
      place = (place + window[axis].before) / window[axis].stride - back[axis];
      guard.insert(guard.end(), {place, cotangent.size(2 + axis) - 1 - place});
    }
    const Value term =
        select(equal(guarded_view(chosen, shape, guard, at, scalar_like(chosen, -1)), positions),
               guarded_view(cotangent, shape, guard, at, zero), zero);
    total = total ? total + term : term;
  }
  return total;
}

// These take the sizes of the result's image. All are linear, so one rule gives their gradients.
using Resampling = Value (*)(Call&, const Value& input, const Shape& sizes);

Value averaged(Call& call, const Value& input, const Shape& sizes) {
  const Window window = pooling_window(call, static_cast<int>(sizes.size()));
  const bool counts_padding = call.flag("count_include_pad");
  if (call.has("divisor_override")) return sum_pool(input, window) / call.real("divisor_override");
  return average_pool(input, window, counts_padding);
}

/// The windows that divide an image into so many parts, which may overlap and differ in size.
struct AdaptiveWindows {
  AdaptiveWindows(const Shape& whole, const Shape& sizes)
      : rank(static_cast<int>(sizes.size())), shape(join(part(whole, 0, 2), sizes)) {
    if (element_count(sizes) == 0) fail("an empty result is not supported");
    for (int axis = 0; axis < rank; ++axis)
      shape.push_back(exact_quotient(whole[2 + axis], sizes[axis])
                          .value_or(ceiling_divide(whole[2 + axis], sizes[axis]) + 1));
    const Coordinates point = axis_variables(shape);
    coordinates = part(point, 0, 2);
    for (int axis = 0; axis < rank; ++axis) {
      const Expr start = point[2 + axis] * whole[2 + axis] / sizes[axis];
      const Expr end = ceiling_divide((point[2 + axis] + 1) * whole[2 + axis], sizes[axis]);
      coordinates.push_back(start + point[2 + rank + axis]);
      guard.push_back(end - 1 - coordinates.back());
      count = count * (end - start);
    }
  }

  /// The view [batch, channels, positions..., taps...], padded with the operation's identity.
  Value of(const Value& input, Operation operation) const {
    return guarded_view(input, shape, guard, coordinates,
                        scalar(input.builder(), identity_of(operation, input.element())));
  }

  int rank;
  Shape shape;
  Coordinates coordinates;
  Guard guard;
  Expr count = 1;
};

Value adaptively_averaged(Call& /*call*/, const Value& input, const Shape& sizes) {
  const AdaptiveWindows windows(input.shape(), sizes);
  const Value total = reduce_last(Operation::add, windows.of(input, Operation::add), windows.rank);
  const Shape shape = windows.count.has_variables() ? total.shape() : Shape();
  return total / cast(index_tensor(input.builder(), shape, windows.count), total.element());
}

Values adaptive_maximum_pool(Call& call, int rank) {
  const Value input = batched(widen(call.tensor()), rank);
  const AdaptiveWindows windows(input.shape(), call.sizes("output_size"));
  const Value values = windows.of(input, Operation::maximum);
  const std::vector<int> taps = axis_range(2 + rank, 2 + 2 * rank);
  const Value largest = reduce(Operation::maximum, values, taps, true);
  const Value positions = windows.of(positions_in_image(input), Operation::minimum);
  const Value candidates = select(equal(values, largest) | ~equal(values, values), positions,
                                  std::numeric_limits<double>::infinity());
  return {largest, reduce_last(Operation::minimum, candidates, rank)};
}

/// A factor that is a power of two gives a plain view. Any other is applied in float32, as PyTorch
/// does.
Value nearest(Call& call, const Value& input, const Shape& sizes) {
  static const std::vector<std::vector<std::string_view>> kScales = {
      {"scales"}, {"scales_h", "scales_w"}, {"scales_d", "scales_h", "scales_w"}};
  Builder& builder = input.builder();
  const auto real = [&](const Expr& size) {
    return cast(index_scalar(builder, size), ElementType::float32);
  };
  const Shape shape = join(part(input.shape(), 0, 2), sizes);
  std::vector<Place> places;
  for (const Expr& variable : axis_variables(shape)) {
    const auto axis = static_cast<int>(places.size());
    Place& place = places.emplace_back(Place{variable});
    if (axis < 2) continue;
    const std::string_view name = kScales[sizes.size() - 1][axis - 2];
    const double stated = call.has(name) ? call.real(name) : 0;
    const int64_t factor =
        exact_quotient(shape[axis], input.size(axis)).value_or(0).constant().value_or(0);
    if (factor == 1 || factor == 2 ||
        (factor > 0 && std::has_single_bit(static_cast<uint64_t>(factor)) &&
         (stated == 0 || stated == static_cast<double>(factor)))) {
      place.offset = variable / factor;
      continue;
    }
    const Value scale =
        stated > 0 ? scalar_like(real(1), 1 / stated) : real(input.size(axis)) / real(shape[axis]);
    const Value positions =
        cast(positions_along(builder, shape[axis], axis, input.rank()), ElementType::float32);
    place = {0, cast(positions * scale, ElementType::int64), input.size(axis) - 1};
  }
  return gather_window(input, shape, places);
}

void add_resampling(Registry& registry, const std::string& name, int rank, Resampling resample) {
  const auto image = [rank](const Shape& shape) {
    return part(shape, static_cast<int>(shape.size()) - rank);
  };
  registry.add(name, [=](Call& call) {
    call.ignore({"output_size"});
    return resample(call, batched(widen(call.tensor()), rank), image(call.shape()));
  });
  registry.add(name + "_backward", [=](Call& call) {
    call.ignore({"self", "input_size", "output_size"});
    const Value cotangent = batched(widen(call.tensor("grad_output")), rank);
    const Value anywhere = batched(broadcast_to(scalar_like(cotangent, 0), call.shape()), rank);
    const auto forward = [&](const Values& given) {
      return resample(call, given[0], image(cotangent.shape()));
    };
    return autodiff::pull_back(anywhere, {}, forward, cotangent);
  });
}

}  // namespace

void add_windows(Registry& registry) {
  registry.add("convolution", convolution);
  registry.add_general("convolution_backward", convolution_gradients);
  for (const int rank : {2, 3}) {
    const std::string pool = fmt::format("max_pool{}d_with_indices", rank);
    registry.add_general(pool, [rank](Call& call) { return maximum_pool(call, rank); });
    const std::string adaptive = fmt::format("adaptive_max_pool{}d", rank);
    registry.add_general(adaptive,
                         [rank](Call& call) { return adaptive_maximum_pool(call, rank); });
    registry.add(pool + "_backward",
                 [rank](Call& call) { return windowed_maximum_gradient(call, rank); });
    registry.add(adaptive + "_backward",
                 [rank](Call& call) { return maximum_pool_gradient(call, rank); });
    add_resampling(registry, fmt::format("avg_pool{}d", rank), rank, averaged);
    add_resampling(registry, fmt::format("_adaptive_avg_pool{}d", rank), rank, adaptively_averaged);
  }
  for (const int rank : {1, 2, 3})
    add_resampling(registry, fmt::format("upsample_nearest{}d", rank), rank, nearest);
}

}  // namespace sessile::aten
