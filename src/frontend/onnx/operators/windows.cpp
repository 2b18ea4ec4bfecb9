// Convolutions and pools.

#include "frontend/onnx/operators/windows.h"

#include <algorithm>

#include "frontend/onnx/registry.h"
#include "ops/contraction.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"
#include "ops/window.h"

namespace sessile::onnx {
namespace {

using namespace ops;

enum class AutoPad : uint8_t { given, upper, lower };

AutoPad auto_pad(Call& call) {
  using enum AutoPad;
  return call.choose<AutoPad>("auto_pad", {{"NOTSET", given},
                                           {"", given},
                                           {"VALID", given},
                                           {"SAME_UPPER", upper},
                                           {"SAME_LOWER", lower}});
}

void share_padding(WindowAxis& axis, const Expr& total, bool more_after) {
  axis.before = more_after ? total / 2 : total - total / 2;
  axis.after = total - axis.before;
}

/// An attribute with `count` numbers, none below `least`, which is also their default.
std::vector<int64_t> numbers(Call& call, std::string_view name, size_t count, int64_t least) {
  std::vector<int64_t> values = call.integers(name, std::vector<int64_t>{});
  if (values.empty()) values.assign(count, least);
  if (values.size() != count) fail("expected {} {}, found {}", count, name, values.size());
  for (const int64_t value : values) {
    if (value < least || value > kLargestTensorElements) fail("{} cannot hold {}", name, value);
  }
  return values;
}

Window stated_window(Call& call, const Shape& taps) {
  const size_t rank = taps.size();
  const std::vector<int64_t> strides = numbers(call, "strides", rank, 1);
  const std::vector<int64_t> dilations = numbers(call, "dilations", rank, 1);
  std::vector<int64_t> pads = numbers(call, "pads", 2 * rank, 0);
  if (call.text("auto_pad", "") == "VALID") pads.assign(2 * rank, 0);
  Window window;
  for (size_t axis = 0; axis < rank; ++axis) {
    window.push_back({taps[axis], strides[axis], dilations[axis], pads[axis], pads[rank + axis]});
  }
  return window;
}

Window sliding_window(Call& call, const Value& input, const Shape& taps) {
  Window window = stated_window(call, taps);
  const AutoPad mode = auto_pad(call);
  for (int spatial = 0; mode != AutoPad::given && spatial < std::ssize(window); ++spatial) {
    WindowAxis& axis = window[spatial];
    const Expr& size = input.size(2 + spatial);
    const Expr reach = (ceiling_divide(size, axis.stride) - 1) * axis.stride + axis.span();
    share_padding(axis, maximum(reach - size, 0), mode == AutoPad::upper);
  }
  return window;
}

size_t spatial_rank(const Value& input) {
  if (input.rank() < 3) fail("expected a rank of at least 3, found {}", describe(input));
  return input.rank() - 2;
}

Shape kernel_shape(Call& call, const Value& input) {
  if (call.integers("kernel_shape").empty()) fail("kernel_shape is empty");
  const std::vector<int64_t> sizes = numbers(call, "kernel_shape", spatial_rank(input), 1);
  return {sizes.begin(), sizes.end()};
}

Shape taps_of(Call& call, const Value& input, const Value& weights) {
  if (spatial_rank(input) != spatial_rank(weights)) {
    fail("the weights {} do not fit the input {}", describe(weights), describe(input));
  }
  Shape taps = part(weights.shape(), 2);
  if (call.has("kernel_shape")) {
    const Shape stated = kernel_shape(call, input);
    for (size_t axis = 0; axis < taps.size(); ++axis) {
      taps[axis] =
          call.builder().unify(taps[axis], stated[axis], "the weights' size and kernel_shape");
    }
  }
  return taps;
}

Value add_bias(const Value& result, const Value& bias) {
  if (!bias) return result;
  const Value spread = along_axis(to_accumulator(bias), 1, result.rank());
  result.builder().unify(result.size(1), bias.size(0),
                         "the numbers of output channels and of biases");
  return result + spread;
}

Value conv_transpose(Call& call) {
  const Value input = call.input(0);
  const Value weights = call.input(1);
  Window window = stated_window(call, taps_of(call, input, weights));
  const std::vector<int64_t> extra = numbers(call, "output_padding", window.size(), 0);
  std::vector<int64_t> wanted = call.integers("output_shape", std::vector<int64_t>{});
  if (std::ssize(wanted) == input.rank()) wanted.erase(wanted.begin(), wanted.begin() + 2);
  if (!wanted.empty() && wanted.size() != window.size()) {
    fail("expected {} sizes in output_shape, found {}", window.size(), wanted.size());
  }
  const AutoPad mode = auto_pad(call);
  for (int spatial = 0; spatial < std::ssize(window); ++spatial) {
    WindowAxis& axis = window[spatial];
    const Expr& size = input.size(2 + spatial);
    if (!wanted.empty() || mode != AutoPad::given) {
      const Expr total = (size - 1) * axis.stride + axis.span() + extra[spatial] -
                         (wanted.empty() ? size * axis.stride : wanted[spatial]);
      share_padding(axis, maximum(total, 0), mode == AutoPad::upper);
      axis.after = total - axis.before;
    }
    axis.after = axis.after - extra[spatial];
  }
  const Value result = convolve_transposed(input, weights, window, call.integer("group", 1));
  return cast(add_bias(result, call.optional_input(2)), input.element());
}

Operands max_pool_operator(Call& call) {
  const Value input = call.input(0);
  const Window window = pool_window(call, call.input(0));
  const bool is_column_major = call.flag("storage_order");
  if (!call.wants_output(1)) return {max_pool(input, window)};
  Shape shape = input.shape();
  Coordinates point = axis_variables(shape);
  if (is_column_major) {
    std::reverse(shape.begin() + 2, shape.end());
    std::reverse(point.begin() + 2, point.end());
  }
  const Value positions = index_tensor(call.builder(), input.shape(), flatten(point, shape));
  return {max_pool(input, window), max_pool_positions(input, window, positions)};
}

Value max_unpool(Call& call) {
  const Value input = call.input(0);
  Shape shape = part(input.shape(), 0, 2);
  for (const WindowAxis& axis : stated_window(call, kernel_shape(call, input))) {
    const Expr& size = input.size(static_cast<int>(shape.size()));
    shape.push_back(maximum((size - 1) * axis.stride + axis.size - axis.before - axis.after, 0));
  }
  // The indices count through the pool's input, whose shape output_shape restores.
  if (const Value given = call.optional_input(2)) shape = sizes_of(given);
  const Shape flat = {element_count(input.shape())};
  const Value zeros = broadcast_to(scalar_like(input, 0), {element_count(shape)});
  return reshape(
      scatter_elements(zeros, reshape(call.input(1), flat), reshape(input, flat), 0, std::nullopt),
      shape);
}

Value lp_norm(Call& call, const std::function<Value(const Value&)>& add_up) {
  const Value input = call.input(0);
  expect_float(input);
  const Value wide = widen(input);
  const auto order = static_cast<double>(call.integer("p", 2));
  const Value total = add_up(power(absolute(wide), scalar_like(wide, order)));
  return cast(power(total, scalar_like(wide, 1 / order)), input.element());
}

std::vector<int> spatial_axes(Call& call) { return axis_range(2, call.input(0).rank()); }

Value col2im(Call& call) {
  const Value input = call.input(0);
  if (input.rank() != 3) fail("expected a tensor of rank 3, found {}", describe(input));
  const Shape image = sizes_of(call.input(1));
  const Shape taps = sizes_of(call.input(2));
  if (image.size() != taps.size()) fail("image_shape and block_shape differ in length");
  const Expr channels = input.size(1) / maximum(element_count(taps), 1);
  // Each element is added where a window over the image's positions finds it. Padding gets slot 0.
  const Shape plane = join({1, 1}, image);
  const Value slots =
      windows(index_tensor(call.builder(), plane, flatten(axis_variables(plane), plane) + 1),
              stated_window(call, taps), index_scalar(call.builder(), 0));
  const Value by_tap = transpose(reshape(slots, {input.size(2), element_count(taps)}), {1, 0});
  const Expr count = element_count(by_tap.shape());
  const Value updates = reshape(input, {input.size(0), channels, count});
  const Value zeros =
      broadcast_to(scalar_like(input, 0), {input.size(0), channels, element_count(image) + 1});
  const Value sums = scatter_elements(
      zeros, broadcast_to(reshape(by_tap, {count}), updates.shape()), updates, 2, Operation::add);
  return reshape(slice(sums, 2, 1, element_count(image)), join({input.size(0), channels}, image));
}

}  // namespace

Window pool_window(Call& call, const Value& input) {
  Window window = sliding_window(call, input, kernel_shape(call, input));
  const bool round_up = call.flag("ceil_mode") && auto_pad(call) == AutoPad::given;
  for (WindowAxis& axis : window) axis.round_up = round_up;
  return window;
}

Value convolution(Call& call, const Value& input, const Value& weights, const Value& bias) {
  const Window window = sliding_window(call, input, taps_of(call, input, weights));
  return add_bias(convolve(input, weights, window, call.integer("group", 1)), bias);
}

void add_windows(Registry& registry) {
  registry.add("AveragePool", [](Call& call) {
    return average_pool(call.input(0), pool_window(call, call.input(0)),
                        call.flag("count_include_pad"));
  });
  registry.add("Col2Im", col2im);
  registry.add("Conv", [](Call& call) {
    return cast(convolution(call, call.input(0), call.input(1), call.optional_input(2)),
                call.input(0).element());
  });
  registry.add("ConvTranspose", conv_transpose);
  registry.add("GlobalAveragePool",
               [](Call& call) { return mean(call.input(0), spatial_axes(call), true); });
  registry.add("GlobalLpPool", [](Call& call) {
    return lp_norm(call,
                   [&](const Value& powers) { return sum(powers, spatial_axes(call), true); });
  });
  registry.add("GlobalMaxPool", [](Call& call) {
    return reduce(Operation::maximum, call.input(0), spatial_axes(call), true);
  });
  registry.add("LpPool", [](Call& call) {
    return lp_norm(call, [&](const Value& powers) {
      return sum_pool(powers, pool_window(call, call.input(0)));
    });
  });
  registry.add_general("MaxPool", max_pool_operator);
  registry.add("MaxUnpool", max_unpool);
}

}  // namespace sessile::onnx
