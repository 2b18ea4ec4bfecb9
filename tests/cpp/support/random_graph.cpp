#include "support/random_graph.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <random>

namespace sessile::testing {
namespace {

using graph::NodeId;
using enum ElementType;

constexpr int kRuns = 3;
constexpr int kSymbols = 2;

struct Value {
  NodeId node = 0;
  /// Whether every right implementation gives the same bits.
  bool is_exact = true;
};

template <typename Element>
std::vector<Element> joined(std::vector<Element> left, const std::vector<Element>& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

class Generator {
 public:
  Generator(uint64_t seed, int64_t budget) : random_(seed), budget_(budget) {
    if (chance(25)) {
      for (int number = 0; number < kSymbols; ++number) {
        const int64_t least = chance(30) ? 0 : 1;
        symbols_.push_back(
            Expr::symbol(number, number == 0 ? "n" : "m", {least, Expr::kLargestSymbol}));
        sizes_[0][number] = between(17, 40);
        sizes_[1][number] = between(2, 16);
        sizes_[2][number] = least;
      }
    }
    result_.runs.resize(symbols_.empty() ? 1 : kRuns);
    if (!symbols_.empty()) parameter(float32, symbols_);
  }

  RandomGraph generate() && {
    const ElementType type = chance(75) ? float32 : any_type();
    const int64_t rank = chance(90) ? between(2, 4) : between(0, 5);
    values_.push_back(parameter(type, random_shape(rank, budget_ / pick({4, 16, 16, 64}))));
    for (int64_t count = between(1, 9); std::ssize(values_) <= count;) {
      const Value source = chance(80) ? values_.back() : pick(values_);
      const std::optional<Value> next = step(source);
      if (next && fits(shape_of(*next), budget_ / 2)) values_.push_back(*next);
    }
    Value last = values_.back();
    if (type_of(last) == float32 && chance(8)) last = convert(last, pick({float16, bfloat16}));
    graph_.output("y", last.node);
    while (chance(25))
      graph_.output(fmt::format("y{}", graph_.outputs().size()), pick(values_).node);
    result_.graph = std::move(graph_);
    return std::move(result_);
  }

 private:
  using enum Operation;
  using Step = std::optional<Value>;

  // The standard's distributions differ between libraries. No call has two arguments that draw,
  // since their order differs between compilers.
  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % static_cast<uint64_t>(most - least + 1));
  }
  bool chance(int percent) { return between(0, 99) < percent; }
  template <typename Element>
  Element pick(const std::vector<Element>& choices) {
    return choices[between(0, std::ssize(choices) - 1)];
  }
  template <typename Element>
  Element pick(std::initializer_list<Element> choices) {
    return pick(std::vector(choices));
  }
  ElementType any_type() { return static_cast<ElementType>(between(0, static_cast<int>(float64))); }

  Shape shape_of(Value value) const { return graph_[value.node].type.shape; }
  ElementType type_of(Value value) const { return graph_[value.node].type.element; }
  int64_t largest(const Expr& extent) const { return evaluate(extent, sizes_[0]); }
  bool fits(const Shape& shape, int64_t limit) const {
    int64_t count = 1;
    for (const Expr& extent : shape) count *= std::max<int64_t>(largest(extent), 1);
    return count <= limit && shape.size() <= 8;
  }
  bool is_wide_float(Value value) const { return type_of(value) >= float32; }

  int64_t random_size() {
    if (chance(1)) return 0;
    if (chance(12)) return 1;
    if (chance(40)) return between(2, 9);
    if (chance(45)) return pick({8, 12, 16, 24, 32, 48, 64, 96, 128, 256});
    return between(10, chance(80) ? 40 : 300);
  }

  Expr random_extent() { return !symbols_.empty() && chance(30) ? pick(symbols_) : random_size(); }

  Shape random_shape(int64_t rank, int64_t limit) {
    while (true) {
      Shape shape;
      while (std::ssize(shape) < rank) shape.push_back(random_extent());
      if (fits(shape, limit)) return shape;
    }
  }

  Tensor random_tensor(ElementType type, const Shape& shape, size_t run) {
    std::vector<int64_t> sizes;
    for (const Expr& extent : shape) sizes.push_back(evaluate(extent, sizes_.at(run)));
    Tensor tensor = Tensor::zeros(type, sizes);
    const int64_t limit = type == boolean ? 1 : chance(80) ? 9 : int64_t{1} << 61;
    for (int64_t position = 0; position < tensor.size(); ++position) {
      const int64_t draw = is_float(type) ? between(-1'500'000, 1'500'000) : between(-limit, limit);
      tensor.set(position, is_float(type)
                               ? Literal::from_double(type, static_cast<double>(draw) / 1e6)
                               : Literal::from_integer(type, draw));
    }
    return tensor;
  }

  Value parameter(ElementType type, const Shape& shape) {
    for (size_t run = 0; run < result_.runs.size(); ++run) {
      result_.runs[run].push_back(random_tensor(type, shape, run));
    }
    return {graph_.parameter(fmt::format("x{}", graph_.parameters().size()), {type, shape})};
  }

  /// A new constant or parameter.
  Value leaf(ElementType type, const Shape& shape) {
    const bool is_fixed =
        std::ranges::all_of(shape, [](const Expr& size) { return size.constant().has_value(); });
    return is_fixed && chance(60) ? Value{graph_.constant(random_tensor(type, shape, 0))}
                                  : parameter(type, shape);
  }

  /// A table of positions in [0, extent), from a parameter that also holds negative ones.
  NodeId table(const Shape& shape, const Expr& extent) {
    const Value indices = parameter(int64, shape);
    for (size_t run = 0; run < result_.runs.size(); ++run) {
      Tensor& tensor = result_.runs[run].back();
      const int64_t size = evaluate(extent, sizes_.at(run));
      for (int64_t position = 0; position < tensor.size(); ++position) {
        tensor.set(position, Literal::from_integer(int64, between(-size, size - 1)));
      }
    }
    return graph_.map(checked_index, {indices.node, graph_.index(shape, extent)});
  }

  Value view(Value source, const Shape& shape, Coordinates coordinates) {
    return {graph_.view(shape, {{{}, 0, std::move(coordinates)}}, {source.node}), source.is_exact};
  }

  Value scalar(ElementType type, double number) {
    return {graph_.constant(Tensor::scalar(Literal::from_double(type, number)))};
  }
  Value like(Value model, double number) {
    return view(scalar(type_of(model), number), shape_of(model), {});
  }

  Value map(Operation operation, const std::vector<Value>& operands) {
    // A product may be fused with a sum, and a quotient may become a product.
    const bool rounds = is_transcendental(operation) || operation == multiply_add ||
                        operation == multiply || operation == divide || operation == square_root;
    Value result{0, !(rounds && is_wide_float(operands.back()))};
    std::vector<NodeId> inputs;
    for (const Value operand : operands) {
      inputs.push_back(operand.node);
      result.is_exact = result.is_exact && operand.is_exact;
    }
    result.node = graph_.map(operation, inputs);
    return result;
  }

  Value convert(Value value, ElementType type) {
    return {graph_.convert(cast, value.node, type), value.is_exact};
  }

  Value reduce(Operation operation, Value value, size_t count) {
    const bool rounds = is_float(type_of(value)) && (operation == add || operation == multiply);
    return {graph_.reduce(operation, value.node, static_cast<int>(count)),
            value.is_exact && !rounds};
  }

  /// Keeps a sum of this many terms near one.
  Value scaled(Value sum, const Expr& terms, double exponent) {
    if (!is_float(type_of(sum))) return sum;
    return map(multiply,
               {sum, like(sum, std::pow(static_cast<double>(largest(terms) + 1), -exponent))});
  }

  Value permuted(Value value, const std::vector<size_t>& order) {
    const Shape source = shape_of(value);
    Shape shape;
    for (const size_t axis : order) shape.push_back(source[axis]);
    const Coordinates axes = axis_variables(shape);
    Coordinates coordinates(order.size());
    for (size_t axis = 0; axis < order.size(); ++axis) coordinates[order[axis]] = axes[axis];
    return view(value, shape, coordinates);
  }

  std::vector<size_t> random_order(size_t rank) {
    std::vector<size_t> order(rank);
    std::iota(order.begin(), order.end(), 0);
    for (int64_t axis = 1; axis < std::ssize(order); ++axis)
      std::swap(order[axis], order[between(0, axis)]);
    return order;
  }

  /// Another value of the same type and shape: an earlier one, or a new one, often broadcast.
  Value partner(Value value, bool must_be_exact = false) {
    std::vector<Value> alike;
    for (const Value other : values_) {
      if (graph_[other.node].type == graph_[value.node].type &&
          (other.is_exact || !must_be_exact)) {
        alike.push_back(other);
      }
    }
    if (!alike.empty() && chance(alike.size() > 1 ? 50 : 10)) return pick(alike);
    const Shape shape = shape_of(value);
    const int kept = chance(40) ? 100 : 40;
    Coordinates coordinates;
    Shape source;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (!chance(kept)) continue;
      coordinates.push_back(axis_variables(shape)[axis]);
      source.push_back(shape[axis]);
    }
    return view(leaf(type_of(value), source), shape, coordinates);
  }

  Step step(Value value) {
    const int64_t kind = between(0, 99);
    if (kind < 24) return is_wide_float(value) ? smooth_map(value) : exact_map(value);
    if (kind < 28) return exact_map(value);
    if (kind < 30) return broadcast(value);
    const size_t rank = shape_of(value).size();
    if (rank == 0) return std::nullopt;
    const auto axis = static_cast<size_t>(between(0, static_cast<int64_t>(rank) - 1));
    if (kind < 37) return permuted(value, random_order(rank));
    if (kind < 44) return reshape(value, axis);
    if (kind < 49) return slice(value, axis);
    if (kind < 53) return concatenate(value, axis);
    if (kind < 56) return pad(value, axis);
    if (kind < 59) return gather(value, axis);
    if (kind < 61) return scatter(value, axis);
    if (type_of(value) == boolean) return reduction(value);
    if (is_narrow_float(type_of(value))) value = convert(value, float32);
    if (kind < 68) return reduction(value);
    if (kind < 70) return scan(value);
    if (kind < 76) return normalise(value, chance(60) ? rank - 1 : axis);
    if (kind < 88) return product(value);
    return window(value, kind < 97);
  }

  Value activation(Value value) {
    switch (between(0, 4)) {
      case 0:
        return map(maximum, {value, like(value, 0)});
      case 1:
        return map(multiply, {value, map(sigmoid, {value})});
      case 2:
        return map(error_function, {value});
      case 3:
        return map(hyperbolic_tangent, {value});
      default:
        return map(pick({negate, absolute, sine, cosine, arc_tangent}), {value});
    }
  }

  Step smooth_map(Value value) {
    const int64_t kind = between(0, 9);
    if (kind < 3) return activation(value);
    const Value size = map(absolute, {value});
    if (kind == 3) return map(pick({exponential, exponential_minus_one}), {map(negate, {size})});
    const Value positive = map(add, {size, like(value, 1)});
    if (kind == 4) return map(pick({logarithm, logarithm_one_plus, square_root}), {positive});
    const Value other = partner(value);
    if (kind == 5) {
      return chance(70) ? map(divide, {other, positive})
                        : map(power, {positive, map(sine, {other})});
    }
    if (kind == 6) return map(multiply_add, {map(arc_tangent, {value}), other, partner(value)});
    return map(pick({add, add, subtract, multiply, minimum, maximum}), {value, other});
  }

  /// Operations that jump, which only an exact value may meet.
  Step exact_map(Value value) {
    if (!value.is_exact) return std::nullopt;
    const ElementType type = type_of(value);
    const int64_t kind = between(0, 9);
    if (kind < 3) {
      const ElementType target = chance(40) ? float32 : any_type();
      if (is_integer(type) && is_float(target)) value = map(remainder, {value, like(value, 3)});
      return convert(value, target);
    }
    const Value other = partner(value, true);
    if (kind < 5) {
      const Value condition = map(pick({less, less_or_equal, equal}), {value, other});
      return chance(20) ? condition : map(select, {condition, value, partner(value)});
    }
    if (type == boolean) {
      return kind == 5 ? map(bitwise_not, {value})
                       : map(pick({bitwise_and, bitwise_or, bitwise_xor}), {value, other});
    }
    if (is_float(type)) {
      if (kind < 7) return map(pick({floor, ceiling, round, negate, absolute}), {value});
      return map(pick({add, subtract, multiply, minimum, maximum}), {value, other});
    }
    if (kind == 5) return map(pick({negate, absolute, bitwise_not}), {value});
    if (kind == 6 && !shape_of(value).empty()) {
      const Shape shape = shape_of(value);
      const Coordinates axes = axis_variables(shape);
      const Value position{
          graph_.index(shape, flatten(axes, shape) % 7 - axes.front() + shape.back())};
      return map(add, {value, convert(position, type)});
    }
    return map(pick({add, subtract, multiply, divide, remainder, minimum, maximum, bitwise_and,
                     bitwise_or, bitwise_xor, shift_left, shift_right}),
               {value, other});
  }

  Step broadcast(Value value) {
    Shape shape = shape_of(value);
    const int64_t axis = between(0, std::ssize(shape));
    shape.insert(shape.begin() + axis, random_extent());
    Coordinates coordinates = axis_variables(shape);
    coordinates.erase(coordinates.begin() + axis);
    return view(value, shape, coordinates);
  }

  /// Merges an axis with the next, splits one, or both.
  Step reshape(Value value, size_t axis) {
    const Shape source = shape_of(value);
    if (element_count(source) == 0) return std::nullopt;
    Shape shape = source;
    const auto next = static_cast<int64_t>(axis) + 1;
    if (next < std::ssize(shape) && chance(65)) {
      shape[axis] = shape[axis] * shape[next];
      shape.erase(shape.begin() + next);
    }
    const int64_t factor = pick({1, 2, 2, 3, 4, 4, 5, 8, 16});
    if (const auto rest = exact_quotient(shape[axis], factor); rest && chance(75)) {
      shape[axis] = *rest;
      shape.insert(shape.begin() + next - between(0, 1), factor);
    }
    return view(value, shape, unflatten(flatten(axis_variables(shape), shape), source));
  }

  Step slice(Value value, size_t axis) {
    Shape shape = shape_of(value);
    const Expr extent = shape[axis];
    const int64_t stride = pick({1, 1, 2, 3});
    const int64_t start = between(0, largest(extent) / 3);
    shape[axis] = ceiling_divide(sessile::maximum(extent - start - between(0, 2), 0), stride);
    if (shape[axis] == 0 && chance(90)) return std::nullopt;
    Coordinates coordinates = axis_variables(shape);
    const Expr forward = coordinates[axis] * stride + start;
    coordinates[axis] = chance(80) ? forward : extent - 1 - forward;
    return view(value, shape, coordinates);
  }

  Step concatenate(Value value, size_t axis) {
    std::vector<Value> parts{value};
    Shape shape = shape_of(value);
    for (int64_t count = between(1, 3); count > 0; --count) {
      Shape part = shape;
      part[axis] = random_extent();
      if (!fits(part, budget_ / 4)) return std::nullopt;
      parts.push_back(chance(50) ? partner(value) : leaf(type_of(value), part));
      shape[axis] = shape[axis] + shape_of(parts.back())[axis];
    }
    if (chance(50)) std::swap(parts.front(), parts.back());
    IndexMap pieces;
    std::vector<NodeId> inputs;
    Expr start = 0;
    for (const Value part : parts) {
      Coordinates coordinates = axis_variables(shape);
      coordinates[axis] = coordinates[axis] - start;
      const Expr extent = shape_of(part)[axis];
      pieces.push_back(
          {{extent - 1 - coordinates[axis]}, static_cast<int>(inputs.size()), coordinates});
      inputs.push_back(part.node);
      start = start + extent;
      value.is_exact = value.is_exact && part.is_exact;
    }
    pieces.back().guard.clear();
    return Value{graph_.view(shape, pieces, inputs), value.is_exact};
  }

  Value padded(Value value, size_t axis, int64_t before, int64_t after, double fill) {
    if (before + after == 0) return value;
    Shape shape = shape_of(value);
    const Expr extent = shape[axis];
    shape[axis] = extent + before + after;
    Coordinates coordinates = axis_variables(shape);
    const Expr inside = coordinates[axis] - before;
    coordinates[axis] = inside;
    return {graph_.view(shape, {{{inside, extent - 1 - inside}, 0, coordinates}, {{}, 1, {}}},
                        {value.node, scalar(type_of(value), fill).node}),
            value.is_exact};
  }

  /// Pads with a constant, with the edge, or by wrapping around.
  Step pad(Value value, size_t axis) {
    const int64_t before = between(0, 3);
    const int64_t after = between(0, 3);
    Shape shape = shape_of(value);
    const Expr extent = shape[axis];
    if (extent.interval().lower < 1 || chance(60))
      return padded(value, axis, before, after, pick({0, 1}));
    shape[axis] = extent + before + after;
    Coordinates coordinates = axis_variables(shape);
    const Expr inside = coordinates[axis] - before;
    coordinates[axis] =
        chance(50) ? inside % extent : sessile::minimum(sessile::maximum(inside, 0), extent - 1);
    return view(value, shape, coordinates);
  }

  /// Replaces an axis by positions from a table, which has one for each slice or each element.
  std::optional<std::pair<Coordinates, NodeId>> look_up(Shape& shape, size_t axis, int input) {
    const Expr extent = shape[axis];
    shape[axis] = random_extent();
    if (extent.interval().lower < 1 || !fits(shape, budget_ / 4)) return std::nullopt;
    Coordinates coordinates = axis_variables(shape);
    const bool by_slice = chance(70);
    const Expr position = by_slice ? coordinates[axis] : flatten(coordinates, shape);
    coordinates[axis] = Expr::lookup(input, position, extent);
    return std::pair(coordinates, table(by_slice ? Shape{shape[axis]} : shape, extent));
  }

  Step gather(Value value, size_t axis) {
    Shape shape = shape_of(value);
    const auto found = look_up(shape, axis, 1);
    if (!found) return std::nullopt;
    return Value{graph_.view(shape, {{{}, 0, found->first}}, {value.node, found->second}),
                 value.is_exact};
  }

  Step scatter(Value value, size_t axis) {
    Shape shape = shape_of(value);
    const auto found = look_up(shape, axis, 2);
    if (!found) return std::nullopt;
    std::optional<Operation> combiner;
    if (type_of(value) != boolean && chance(40)) combiner = pick({add, maximum});
    const Value updates = leaf(type_of(value), shape);
    return Value{
        graph_.scatter({found->first, combiner}, {value.node, updates.node, found->second}),
        value.is_exact};
  }

  Step reduction(Value value) {
    if (chance(50)) value = permuted(value, random_order(shape_of(value).size()));
    const Shape shape = shape_of(value);
    const int64_t count = chance(60) ? 1 : between(1, std::ssize(shape));
    const Expr terms = element_count(Shape(shape.end() - count, shape.end()));
    if (type_of(value) == boolean) return reduce(pick({bitwise_and, bitwise_or}), value, count);
    if (!is_float(type_of(value))) {
      return reduce(pick({add, multiply, minimum, maximum, bitwise_and, bitwise_or}), value, count);
    }
    if (terms.interval().lower > 0 && chance(40))
      return reduce(pick({minimum, maximum}), value, count);
    if (largest(terms) < 50 && chance(20)) return reduce(multiply, map(cosine, {value}), count);
    return scaled(reduce(add, value, count), terms, 1);
  }

  Step scan(Value value) {
    if (chance(40)) value = permuted(value, random_order(shape_of(value).size()));
    if (chance(30)) return Value{graph_.scan(maximum, value.node), value.is_exact};
    const Value sums{graph_.scan(add, value.node), !is_float(type_of(value))};
    return scaled(sums, shape_of(value).back(), 1);
  }

  /// The reduction along one axis, broadcast back to the value's shape.
  Value along(Operation operation, Value value, size_t axis) {
    const Shape shape = shape_of(value);
    std::vector<size_t> order(shape.size());
    std::iota(order.begin(), order.end(), 0);
    const auto position = static_cast<int64_t>(axis);
    std::rotate(order.begin() + position, order.begin() + position + 1, order.end());
    Coordinates coordinates = axis_variables(shape);
    coordinates.erase(coordinates.begin() + position);
    return view(reduce(operation, permuted(value, order), 1), shape, coordinates);
  }

  /// A softmax or a layer normalisation.
  Step normalise(Value value, size_t axis) {
    if (!is_wide_float(value)) return std::nullopt;
    if (chance(50)) {
      const Value weights = map(exponential, {map(subtract, {value, along(maximum, value, axis)})});
      const Value softmax = map(divide, {weights, along(add, weights, axis)});
      return scaled(softmax, shape_of(value)[axis], -0.5);
    }
    const auto mean = [&](Value terms) {
      return scaled(along(add, terms, axis), shape_of(value)[axis], 1);
    };
    const Value centred = map(subtract, {value, mean(value)});
    const Value variance = map(add, {mean(map(multiply, {centred, centred})), like(value, 0.25)});
    const Value normal = map(divide, {centred, map(square_root, {variance})});
    return map(multiply, {normal, partner(value)});
  }

  /// Weights for a product with `value`. They may be stored in a narrower type, as it may be.
  Value weights_for(Value value, const Shape& shape) {
    const graph::Node& node = graph_[value.node];
    ElementType stored = type_of(value);
    if (const auto* source = node.as<graph::Map>();
        source != nullptr && source->operation == cast) {
      const ElementType narrow = graph_[node.inputs[0]].type.element;
      if (is_narrow_float(narrow)) stored = narrow;
    }
    return convert(leaf(stored, shape), type_of(value));
  }

  Value contract(Value left, Value right, size_t count) {
    const Shape shape = shape_of(left);
    const Expr terms = element_count(Shape(shape.end() - static_cast<int64_t>(count), shape.end()));
    const Value products = chance(80) ? map(multiply, {left, right}) : map(multiply, {right, left});
    Value result = scaled(reduce(add, products, count), terms, 0.5);
    if (chance(50)) result = map(add, {result, partner(result)});
    return is_float(type_of(result)) && chance(50) ? activation(result) : result;
  }

  Value maybe_narrowed(Value value) {
    if (!value.is_exact || type_of(value) != float32 || chance(80)) return value;
    return convert(convert(value, pick({float16, bfloat16})), float32);
  }

  /// A matrix product over the last axis, batched over some of the first.
  Step product(Value value) {
    value = maybe_narrowed(value);
    Shape shape = shape_of(value);
    const size_t rank = shape.size();
    const bool is_square = rank >= 2 && chance(15);
    shape.insert(shape.end() - 1, is_square ? shape[rank - 2] : random_extent());
    if (!fits(shape, 2 * budget_)) return std::nullopt;
    const Coordinates axes = axis_variables(shape);
    Coordinates left = axes;
    left.erase(left.end() - 2);
    if (is_square) {
      Coordinates right = axes;
      right.erase(right.end() - 3);
      const Value other = view(partner(value), shape, right);
      return contract(view(value, shape, left), other, 1);
    }
    std::vector<size_t> used(chance(60) ? 0 : between(0, static_cast<int64_t>(rank) - 1));
    std::iota(used.begin(), used.end(), 0);
    used = joined(used, chance(60) ? std::vector{rank, rank - 1} : std::vector{rank - 1, rank});
    const Value weights = weights_at(value, shape, used);
    return contract(view(value, shape, left), weights, 1);
  }

  /// New weights that vary along some axes of a product's terms.
  Value weights_at(Value value, const Shape& shape, const std::vector<size_t>& used) {
    Shape stored;
    Coordinates coordinates;
    for (const size_t axis : used) {
      stored.push_back(shape[axis]);
      coordinates.push_back(axis_variables(shape)[axis]);
    }
    return view(weights_for(value, stored), shape, coordinates);
  }

  /// A convolution or a pool of [batch, channel, spatial axes...].
  Step window(Value value, bool is_convolution) {
    const Shape input = shape_of(value);
    const auto channels = input.size() >= 3 ? input[1].constant() : std::nullopt;
    if (!channels || *channels == 0) return std::nullopt;
    const bool is_maximum = !is_convolution && chance(50);
    if (is_convolution) value = maybe_narrowed(value);
    Value source = value;
    Shape places;
    Shape taps;
    std::vector<std::pair<int64_t, int64_t>> steps;
    for (size_t axis = 2; axis < input.size(); ++axis) {
      const int64_t size = pick({1, 1, 2, 3, 3, 3, 5});
      const auto [stride, dilation] =
          steps.emplace_back(std::pair{pick({1, 1, 2}), pick({1, 1, 1, 2})});
      const int64_t before = chance(70) ? size / 2 : 0;
      source =
          padded(source, axis, before, chance(80) ? before : between(0, 2), is_maximum ? -2 : 0);
      const Expr room = shape_of(source)[axis] - (size - 1) * dilation;
      if (largest(room) < 1) return std::nullopt;
      places.push_back(ceiling_divide(sessile::maximum(room, 0), stride));
      taps.emplace_back(size);
    }
    const int64_t groups =
        !is_convolution || chance(25) ? *channels : std::gcd(*channels, pick({1, 1, 1, 2, 4}));
    const int64_t depth = *channels / groups;
    const int64_t filters = !is_convolution || (groups > 4 && chance(75))
                                ? 1
                                : std::max<int64_t>(random_size() / groups, 1);
    const Shape shape = joined(joined({input[0], groups * filters}, places), joined({depth}, taps));
    if (!fits(shape, 3 * budget_)) return std::nullopt;
    const Coordinates axes = axis_variables(shape);
    Coordinates coordinates{axes[0], axes[1] / filters * depth + axes[input.size()]};
    std::vector<size_t> used{1, input.size()};
    for (size_t axis = 0; axis < taps.size(); ++axis) {
      used.push_back(input.size() + 1 + axis);
      coordinates.push_back(axes[axis + 2] * steps[axis].first +
                            axes[used.back()] * steps[axis].second);
    }
    const Value windows = view(source, shape, coordinates);
    if (is_maximum) return reduce(maximum, windows, taps.size() + 1);
    if (!is_convolution)
      return scaled(reduce(add, windows, taps.size() + 1), element_count(taps), 1);
    return contract(windows, weights_at(value, shape, used), taps.size() + 1);
  }

  std::mt19937_64 random_;
  int64_t budget_;
  std::vector<Expr> symbols_;
  /// For each run, the value of each symbol. The first run has the largest.
  std::array<std::array<int64_t, kSymbols>, kRuns> sizes_{};
  graph::Graph graph_;
  std::vector<Value> values_;
  RandomGraph result_;
};

}  // namespace

RandomGraph random_graph(uint64_t seed, int64_t budget) {
  return Generator(seed, budget).generate();
}

std::vector<uint64_t> test_seeds(uint64_t count) {
  uint64_t first = 0;
  if (const char* variable = std::getenv("SESSILE_TEST_SEEDS")) {  // NOLINT(concurrency-mt-unsafe)
    const std::string text = variable;
    first = std::stoull(text);
    count = std::stoull(text.substr(text.find('-') + 1)) - first + 1;
  }
  std::vector<uint64_t> seeds(count);
  std::iota(seeds.begin(), seeds.end(), first);
  return seeds;
}

}  // namespace sessile::testing
