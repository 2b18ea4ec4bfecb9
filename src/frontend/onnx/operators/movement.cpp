#include "ops/movement.h"

#include <algorithm>

#include "frontend/onnx/registry.h"
#include "frontend/onnx/scope.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"

namespace sessile::onnx {
namespace {

using namespace ops;

/// A list that is an attribute in older opsets, and an input in newer ones.
std::vector<Expr> list_of(Call& call, std::string_view name, int position) {
  if (!call.has(name)) return expressions_of(call.input(position));
  const std::vector<int64_t> values = call.integers(name);
  return {values.begin(), values.end()};
}

std::vector<int> axes_or_first(const std::optional<std::vector<int64_t>>& axes, int rank,
                               int count) {
  if (!axes && count > rank) fail("expected at most {} axes, found {}", rank, count);
  return axes ? normalize_axes(*axes, rank) : axis_range(0, count);
}

/// The size that -1 stands for.
Expr inferred_size(const Value& input, Shape others) {
  // Dimensions that stay are cancelled first, so that the rest is right even where they are zero.
  Expr count = 1;
  for (const Expr& size : input.shape()) {
    const auto same = std::ranges::find(others, size);
    if (same != others.end()) {
      others.erase(same);
    } else {
      count = count * size;
    }
  }
  const Expr divisor = element_count(others);
  if (divisor == 0) fail("cannot infer a dimension beside one of size 0");
  return exact_quotient(count, divisor).value_or(count / maximum(divisor, 1));
}

/// The shape for entries that may turn out to be 0 or -1 in a run.
Shape run_time_shape(const Value& input, Shape entries, bool copies_zeros) {
  Builder& builder = input.builder();
  const auto as_symbol = [&](const Expr& size) {
    if (size.constant()) return size;
    return builder.extent(index_scalar(builder, size).node(), {0, Expr::kLargestSymbol});
  };
  Expr inferred_count = 0;
  Value known = index_scalar(builder, 1);
  for (int axis = 0; axis < std::ssize(entries); ++axis) {
    Expr& entry = entries[axis];
    builder.require(entry + 1, "a size in the shape is below -1");
    inferred_count = inferred_count + is_less(entry, 0);
    if (copies_zeros && axis < input.rank()) entry = entry + is_equal(entry, 0) * input.size(axis);
    known = known * index_scalar(builder, as_symbol(magnitude(entry)));
  }
  builder.require(1 - inferred_count, "the shape has more than one -1");
  const Expr inferred = element_count(input.shape()) / maximum(expressions_of(known)[0], 1);
  for (Expr& entry : entries) entry = as_symbol(maximum(entry, 0) + is_less(entry, 0) * inferred);
  return entries;
}

/// Whether an open size has nothing to do with the input's own. One that follows from those is zero
/// only if the input is empty, and is best kept as simple as it is.
bool is_foreign(const Expr& size, const Value& input) {
  bool is_own = false;
  visit_atoms(size, [&](const Atom& atom) {
    for (const Expr& extent : input.shape())
      visit_atoms(extent, [&](const Atom& other) { is_own = is_own || same_atom(atom, other); });
  });
  return !is_own && !size.constant();
}

Value reshape_operator(Call& call) {
  const Value input = call.input(0);
  Shape shape = list_of(call, "shape", 1);
  if (std::ssize(shape) > kLargestRank) check_limits(shape);
  const bool copies_zeros = !call.flag("allowzero");
  const auto is_unsettled = [](const Expr& entry) {
    return !entry.constant() && !is_nonnegative(entry);
  };
  if (std::ranges::any_of(shape, is_unsettled) && !call.input(1).is_known()) {
    return reshape(input, run_time_shape(input, shape, copies_zeros));
  }
  std::optional<int> inferred;
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] == 0 && copies_zeros) {
      if (axis >= input.rank())
        fail("the 0 at axis {} has no size of {} to copy", axis, describe(input));
      shape[axis] = input.size(axis);
    } else if (shape[axis] == -1 && !inferred) {
      inferred = axis;
    } else {
      call.builder().require(shape[axis], fmt::format("{} is not a valid shape", to_string(shape)));
      shape[axis] = maximum(shape[axis], 0);
      if (copies_zeros && axis < input.rank() && is_foreign(shape[axis], input))
        shape[axis] = shape[axis] + is_less(shape[axis], 1) * input.size(axis);
    }
  }
  if (inferred) {
    shape[*inferred] = 1;
    check_limits(shape);
    shape[*inferred] = inferred_size(input, shape);
  }
  return reshape(input, shape);
}

Value flatten_operator(Call& call) {
  const Value input = call.input(0);
  const int64_t given = call.integer("axis", 1);
  const int axis = given == input.rank() ? input.rank() : normalize_axis(given, input.rank());
  return reshape(input, {element_count(part(input.shape(), 0, axis)),
                         element_count(part(input.shape(), axis))});
}

Value squeeze_operator(Call& call) {
  const Value input = call.input(0);
  std::vector<int> axes = call.axes("axes", 1, input.rank());
  if (!axes.empty()) return squeeze(input, axes);
  for (int axis = 0; axis < input.rank(); ++axis) {
    const std::string refusal =
        fmt::format("without axes, the rank depends on whether {} is 1: fix that dimension",
                    to_string(input.size(axis)));
    if (call.scope().ask({is_equal(input.size(axis), 1), false, refusal})) axes.push_back(axis);
  }
  return squeeze(input, axes);
}

Value unsqueeze_operator(Call& call) {
  const Value input = call.input(0);
  const Expr count =
      call.has("axes") ? std::ssize(call.integers("axes")) : element_count(call.input(1).shape());
  if (count.offset() > kLargestRank) check_limits(Shape(kLargestRank + 1, 1));
  return unsqueeze(input, call.axes("axes", 1, input.rank() + static_cast<int>(count.offset())));
}

Value transpose_operator(Call& call) {
  const Value input = call.input(0);
  if (call.has("perm"))
    return transpose(input, normalize_axes(call.integers("perm"), input.rank()));
  std::vector<int> order = axis_range(0, input.rank());
  std::ranges::reverse(order);
  return transpose(input, order);
}

Value slice_operator(Call& call) {
  Value result = call.input(0);
  const std::vector<Expr> starts = list_of(call, "starts", 1);
  const std::vector<Expr> ends = list_of(call, "ends", 2);
  const std::vector<int> axes = axes_or_first(call.attribute_or_input("axes", 3), result.rank(),
                                              static_cast<int>(starts.size()));
  const std::vector<int64_t> steps = call.optional_input(4) ? call.constant_integers(4, "steps")
                                                            : std::vector<int64_t>(axes.size(), 1);
  if (starts.size() != axes.size() || ends.size() != axes.size() || steps.size() != axes.size()) {
    fail("expected equally many starts, ends, axes and steps, found {}, {}, {} and {}",
         starts.size(), ends.size(), axes.size(), steps.size());
  }
  for (size_t entry = 0; entry < axes.size(); ++entry) {
    result = clamped_slice(result, axes[entry], starts[entry], ends[entry], steps[entry]);
  }
  return result;
}

Operands split(Call& call) {
  const Value input = call.input(0);
  const int axis = call.axis(input.rank(), 0);
  const Expr& total = input.size(axis);
  const int64_t count = call.output_count();
  Shape sizes;
  if (call.has("split") || call.optional_input(1)) sizes = list_of(call, "split", 1);
  if (sizes.empty() && count > 0) {
    const Expr chunk = call.has("num_outputs") ? ceiling_divide(total, count) : total / count;
    sizes.assign(count, chunk);
    for (int64_t position = count - 1; call.has("num_outputs") && position > 0; --position) {
      sizes[position] = maximum(minimum(chunk, total - chunk * position), 0);
    }
  }
  if (std::ssize(sizes) != count || call.integer("num_outputs", count) != count) {
    fail("the number of parts differs from the node's {} outputs", count);
  }
  Expr end = 0;
  for (Expr& size : sizes) {
    call.builder().require(size, fmt::format("the size {} is negative", to_string(size)));
    size = maximum(size, 0);
    end = end + size;
  }
  call.builder().unify(total, end, "the size of the axis and the sum of its parts");
  Operands parts;
  Expr start = 0;
  for (const Expr& size : sizes) {
    parts.emplace_back(slice(input, axis, start, size));
    start = start + size;
  }
  return parts;
}

Value pad_operator(Call& call) {
  const Value input = call.input(0);
  const std::vector<Expr> pads = list_of(call, "pads", 1);
  const std::vector<int> axes =
      axes_or_first(call.attribute_or_input("axes", 3), input.rank(), input.rank());
  if (pads.size() != 2 * axes.size())
    fail("expected {} pads, found {}", 2 * axes.size(), pads.size());
  Shape before(input.rank());
  Shape after(input.rank());
  for (size_t entry = 0; entry < axes.size(); ++entry) {
    before[axes[entry]] = pads[entry];
    after[axes[entry]] = pads[axes.size() + entry];
  }
  Value fill = call.has("value") ? scalar_like(input, call.real("value")) : call.optional_input(2);
  if (fill && element_count(fill.shape()) == 0) fill = {};
  const auto mode = call.choose<PadMode>("mode", {{"constant", PadMode::constant},
                                                  {"edge", PadMode::edge},
                                                  {"reflect", PadMode::reflect},
                                                  {"wrap", PadMode::wrap}});
  return pad(input, before, after, mode, fill);
}

Value center_crop_pad(Call& call) {
  const Value input = call.input(0);
  const Shape sizes = sizes_of(call.input(1));
  const std::vector<int> axes = call.has("axes")
                                    ? normalize_axes(call.integers("axes"), input.rank())
                                    : axis_range(0, input.rank());
  if (sizes.size() != axes.size()) fail("expected {} sizes, found {}", axes.size(), sizes.size());
  Shape before(input.rank());
  Shape after(input.rank());
  for (size_t entry = 0; entry < axes.size(); ++entry) {
    const Expr growth = sizes[entry] - input.size(axes[entry]);
    before[axes[entry]] = maximum(growth, 0) / 2 - maximum(-growth, 0) / 2;
    after[axes[entry]] = growth - before[axes[entry]];
  }
  return pad(input, before, after);
}

/// The input, which must be an image, and the block size.
std::pair<Value, int64_t> image_and_block(Call& call) {
  const Value input = call.input(0);
  const int64_t block = call.integer("blocksize");
  if (input.rank() != 4) fail("expected a tensor of rank 4, found {}", describe(input));
  if (block < 1) fail("expected a positive blocksize, found {}", block);
  return {input, block};
}

bool is_channel_first(Call& call) {
  return call.choose<bool>("mode", {{"DCR", false}, {"CRD", true}});
}

Value depth_to_space(Call& call) {
  const auto [input, block] = image_and_block(call);
  const Shape& from = input.shape();
  const Expr channels = from[1] / (Expr(block) * block);
  const Value blocks =
      is_channel_first(call)
          ? transpose(reshape(input, {from[0], channels, block, block, from[2], from[3]}),
                      {0, 1, 4, 2, 5, 3})
          : transpose(reshape(input, {from[0], block, block, channels, from[2], from[3]}),
                      {0, 3, 4, 1, 5, 2});
  return reshape(blocks, {from[0], channels, from[2] * block, from[3] * block});
}

Value space_to_depth(Call& call) {
  const auto [input, block] = image_and_block(call);
  const Shape& from = input.shape();
  const Expr rows = from[2] / block;
  const Expr columns = from[3] / block;
  const Value blocks = reshape(input, {from[0], from[1], rows, block, columns, block});
  return reshape(is_channel_first(call) ? transpose(blocks, {0, 1, 3, 5, 2, 4})
                                        : transpose(blocks, {0, 3, 5, 1, 2, 4}),
                 {from[0], from[1] * block * block, rows, columns});
}

}  // namespace

void add_movement(Registry& registry) {
  registry.add("CenterCropPad", center_crop_pad);
  registry.add("Concat", [](Call& call) {
    return concatenate(
        call.all_inputs(),
        call.axis(call.input(0).rank(), call.opset() < 4 ? std::optional(1) : std::nullopt));
  });
  registry.add("DepthToSpace", depth_to_space);
  registry.add("Expand", [](Call& call) {
    const Value input = call.input(0);
    const Shape sizes = sizes_of(call.input(1));
    const Shape shape = broadcast_shapes(call.builder(), input.shape(), sizes);
    broadcast_coordinates(call.builder(), sizes, shape, axis_variables(shape));
    return broadcast_to(input, shape);
  });
  registry.add("Flatten", flatten_operator);
  registry.add_general("Identity", [](Call& call) { return Operands{call.operand(0)}; });
  registry.add("Pad", pad_operator);
  registry.add("Reshape", reshape_operator);
  registry.add("Slice", slice_operator);
  registry.add("SpaceToDepth", space_to_depth);
  registry.add_general("Split", split);
  registry.add("Squeeze", squeeze_operator);
  registry.add("Tile", [](Call& call) { return tile(call.input(0), sizes_of(call.input(1))); });
  registry.add("Transpose", transpose_operator);
  registry.add("Unsqueeze", unsqueeze_operator);
}

}  // namespace sessile::onnx
