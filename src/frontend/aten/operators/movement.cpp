#include "ops/movement.h"

#include "autodiff/gradient.h"
#include "frontend/aten/registry.h"
#include "ops/bits.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"

namespace sessile::aten {
namespace {

using namespace ops;

/// A position that counts from the end if it is negative.
Expr from_start(const Expr& position, const Expr& size) {
  return position + size * is_less(position, 0);
}

// Each of these says where the elements of a view of `shape` lie in "self".
using Locator = Coordinates (*)(Call&, const Shape& shape);

Coordinates in_slice(Call& call, const Shape& shape) {
  const Value whole = call.tensor();
  const int axis = call.axis(whole.rank());
  call.ignore({"end"});
  const Expr start = call.has("start") ? maximum(call.size("start"), -Expr::kLargestSymbol) : 0;
  Coordinates coordinates = axis_variables(shape);
  if (shape[axis] == 0) return coordinates;
  coordinates[axis] =
      maximum(from_start(start, whole.size(axis)), 0) + coordinates[axis] * call.size("step");
  return coordinates;
}

Coordinates in_selection(Call& call, const Shape& shape) {
  const Value whole = call.tensor();
  const int axis = call.axis(whole.rank());
  const Expr position = from_start(call.size("index"), whole.size(axis));
  call.builder().require(minimum(position, whole.size(axis) - 1 - position),
                         "the index is out of range");
  Coordinates coordinates = axis_variables(shape);
  coordinates.insert(coordinates.begin() + axis, position);
  return coordinates;
}

Coordinates in_diagonal(Call& call, const Shape& shape) {
  const int rank = call.tensor().rank();
  const int first = call.axis(rank, "dim1");
  const int second = call.axis(rank, "dim2");
  const Expr offset = call.size("offset");
  const Coordinates point = axis_variables(shape);
  Coordinates coordinates;
  for (int axis = 0, next = 0; axis < rank; ++axis) {
    const bool is_diagonal = axis == first || axis == second;
    coordinates.push_back(is_diagonal ? point.back() + maximum(axis == first ? -offset : offset, 0)
                                      : point[next++]);
  }
  return coordinates;
}

Coordinates at_strides(Call& call, const Shape& shape) {
  call.ignore({"size"});
  return strided_coordinates(call.tensor(), shape, call.sizes("stride"),
                             call.has("storage_offset") ? call.size("storage_offset") : 0);
}

Value scattered_into(Call& call, Locator locate) {
  call.ignore({"step"});
  const Value updates = call.operand("src", call.element());
  std::vector<Place> places;
  for (const Expr& coordinate : locate(call, updates.shape())) places.push_back({coordinate});
  return scatter_window(call.tensor(), updates, places, std::nullopt);
}

/// The gradient of a slice puts it among zeros, which needs no storage.
Value slice_scatter(Call& call) {
  const Value whole = call.tensor();
  const Value updates = call.operand("src", call.element());
  const auto fill = uniform_element(whole);
  if (!fill || call.size("step") != 1 || element_count(updates.shape()) == 0)
    return scattered_into(call, in_slice);
  const int axis = call.axis(whole.rank());
  Shape before(whole.rank());
  Shape after(whole.rank());
  before[axis] = in_slice(call, updates.shape())[axis] - Expr::variable(axis, updates.size(axis));
  after[axis] = whole.size(axis) - updates.size(axis) - before[axis];
  return pad(updates, before, after, PadMode::constant, scalar(call.builder(), *fill));
}

Value unfold(Call& call) {
  const Value input = call.ranked();
  call.ignore({"size", "step", "dimension"});
  if (call.tensor().rank() == 0) return slice(input, 0, 0, call.shape()[0]);
  Coordinates coordinates = axis_variables(call.shape());
  Expr& sliding = coordinates[call.axis(input.rank(), "dimension")];
  sliding = sliding * call.size("step") + coordinates.back();
  coordinates.pop_back();
  return view(input, call.shape(), std::move(coordinates));
}

Values split(Call& call) {
  call.ignore({"split_size", "split_sizes"});
  const Value input = call.tensor();
  const int axis = call.axis(input.rank());
  Values parts;
  for (Expr start = 0; call.wants(parts.size());) {
    const Shape& shape = call.shape(parts.size());
    const Expr count = std::ssize(shape) == input.rank() ? shape[axis] : 1;
    parts.push_back(slice(input, axis, start, count));
    start = start + count;
  }
  return parts;
}

Value cat(Call& call) {
  Values parts;
  for (const Value& part : call.tensors("tensors")) {
    if (element_count(part.shape()) != 0) parts.push_back(cast(part, call.element()));
  }
  call.ignore({"dim"});
  if (parts.empty()) return view(call.tensors("tensors")[0], call.shape(), {});
  return concatenate(parts, call.axis(parts[0].rank()));
}

Value roll(Call& call) {
  std::vector<int64_t> axes = call.integers("dims");
  const std::vector<Expr> shifts = call.sizes("shifts");
  Value result =
      axes.empty() ? reshape(call.tensor(), {element_count(call.shape())}) : call.ranked();
  if (axes.empty()) axes = {0};
  for (size_t position = 0; position < axes.size() && element_count(result.shape()) != 0;
       ++position) {
    const int axis = normalize_axis(axes[position], result.rank());
    const Expr size = result.size(axis);
    const Expr shift = shifts.at(position) % maximum(size, 1);
    result = concatenate(
        {slice(result, axis, size - shift, shift), slice(result, axis, 0, size - shift)}, axis);
  }
  return result;
}

Value padded(Call& call, const Value& input, PadMode mode) {
  const std::string_view name = mode == PadMode::constant ? "pad" : "padding";
  const std::vector<Expr> amounts = call.sizes(name);
  Shape before(input.rank());
  Shape after(input.rank());
  for (size_t pair = 0; pair < amounts.size() / 2; ++pair) {
    before[input.rank() - 1 - pair] = amounts[2 * pair];
    after[input.rank() - 1 - pair] = amounts[2 * pair + 1];
  }
  if (mode == PadMode::constant) return pad(input, before, after, mode, call.filling("value"));
  // Here cropping comes after padding.
  const auto each = [](Shape list, Expr (*bound)(const Expr&, const Expr&)) {
    for (Expr& amount : list) amount = bound(amount, 0);
    return list;
  };
  const Value grown = pad(input, each(before, maximum), each(after, maximum), mode);
  return pad(grown, each(before, minimum), each(after, minimum));
}

Value view_as_type(Call& call) {
  const Value input = call.tensor();
  const int ratio = size_of(call.element()) / size_of(input.element());
  const Value parts = ratio > 1 ? reshape(input, join(call.shape(), {ratio})) : input;
  return reshape(reinterpret(parts, call.element()), call.shape());
}

}  // namespace

void add_movement(Registry& registry) {
  const auto add = [&](std::string_view names, std::function<Value(Call&)> translation) {
    registry.add(names, std::move(translation), true);
  };
  add("view view_copy _unsafe_view squeeze squeeze.dim squeeze.dims unsqueeze alias detach clone "
      "lift_fresh_copy",
      [](Call& call) {
        call.ignore({"size", "dim"});
        const Value input = call.tensor();
        return reshape(input, call.shape());
      });
  add("view.dtype", view_as_type);
  add("expand", [](Call& call) {
    call.ignore({"size", "implicit"});
    return broadcast_to(call.tensor(), call.shape());
  });
  add("permute permute_copy", [](Call& call) {
    return transpose(call.tensor(), normalize_axes(call.integers("dims"), call.tensor().rank()));
  });
  add("t", [](Call& call) { return move_axis(call.ranked(), 0, -1); });
  add("transpose.int", [](Call& call) {
    std::vector<int> order = axis_range(0, call.ranked().rank());
    std::swap(order[call.axis(call.ranked().rank(), "dim0")],
              order[call.axis(call.ranked().rank(), "dim1")]);
    return transpose(call.ranked(), order);
  });
  for (const auto& [name, locator] : std::map<std::string_view, Locator>{
           {"slice.Tensor", in_slice}, {"select.int", in_selection}, {"diagonal", in_diagonal}}) {
    add(name, [locate = locator](Call& call) {
      call.ignore({"step"});
      return view(call.tensor(), call.shape(), locate(call, call.shape()));
    });
  }
  add("slice_scatter", slice_scatter);
  add("select_scatter", [](Call& call) { return scattered_into(call, in_selection); });
  add("diagonal_scatter", [](Call& call) { return scattered_into(call, in_diagonal); });
  add("as_strided_scatter", [](Call& call) { return scattered_into(call, at_strides); });
  add("unfold", unfold);
  // The caller gives the whole storage as "self".
  add("as_strided", [](Call& call) {
    call.ignore({"size"});
    return strided(call.tensor(), call.shape(), call.sizes("stride"), call.size("storage_offset"));
  });
  registry.add_general(
      "split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes unbind.int "
      "unbind_copy.int",
      split, true);
  add("cat", cat);
  add("roll", roll);
  add("flip", [](Call& call) {
    Value result = call.ranked();
    for (const int axis : normalize_axes(call.integers("dims"), result.rank()))
      result = reverse(result, axis);
    return result;
  });
  add("repeat", [](Call& call) {
    const Value input = call.tensor();
    const std::vector<Expr> repeats = call.sizes("repeats");
    return tile(unsqueeze(input, axis_range(0, static_cast<int>(repeats.size()) - input.rank())),
                repeats);
  });
  add("constant_pad_nd", [](Call& call) { return padded(call, call.tensor(), PadMode::constant); });
  add("reflection_pad1d reflection_pad2d reflection_pad3d",
      [](Call& call) { return padded(call, call.tensor(), PadMode::reflect); });
  add("replication_pad1d replication_pad2d replication_pad3d",
      [](Call& call) { return padded(call, call.tensor(), PadMode::edge); });
  registry.add("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward",
               [](Call& call) {
                 const auto forward = [&](const Values& given) {
                   return padded(call, given[0], PadMode::edge);
                 };
                 return autodiff::pull_back(call.operand("self"), {}, forward,
                                            call.tensor("grad_output"));
               });
}

}  // namespace sessile::aten
