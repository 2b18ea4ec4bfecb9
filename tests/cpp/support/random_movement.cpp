#include "support/random_movement.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>

#include "ops/contraction.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"
#include "ops/window.h"

namespace sessile::testing {
namespace {

using ops::Value;

constexpr int64_t kMostElements = 12'000;
constexpr int64_t kMostTerms = 150'000;

/// No call has two arguments that draw, since their order differs between compilers.
class Generator {
 public:
  explicit Generator(uint64_t seed) : random_(seed), sizes_({between(5, 12), between(1, 4), 0}) {
    is_open_ = chance(25);
    const int64_t least = chance(30) ? 0 : 1;
    sizes_[2] = least;
    if (is_open_) open_ = builder_.new_symbol("n", {least, Expr::kLargestSymbol});
    runs_.resize(is_open_ ? sizes_.size() : 1);
    if (is_open_) input({open_});
  }

  RandomGraph generate() && {
    Shape shape = {chance(50) ? open_ : Expr(between(1, 3)), pick({2, 4, 6, 8, 16, 24})};
    for (int64_t more = between(0, 2); more > 0; --more) shape.push_back(pick({1, 3, 4, 8, 16}));
    values_.push_back(input(shape));
    for (int64_t count = between(2, 10); count > 0; --count) {
      const Value next = step(chance(75) ? values_.back() : pick(values_));
      if (next.rank() >= 2 && next.rank() <= 5 && count_of(next.shape()) <= kMostElements) {
        values_.push_back(next);
      }
    }
    output(values_.back());
    while (chance(35)) output(chance(70) ? pick(values_) : rearranged(pick(values_)));
    return {std::move(builder_.graph()), std::move(runs_)};
  }

 private:
  int64_t between(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(random_() % static_cast<uint64_t>(most - least + 1));
  }
  bool chance(int percent) { return between(0, 99) < percent; }
  template <typename Element>
  Element pick(const std::vector<Element>& choices) {
    return choices[between(0, std::ssize(choices) - 1)];
  }
  int pick(std::initializer_list<int> choices) { return pick(std::vector(choices)); }
  int any_axis(const Value& value) { return static_cast<int>(between(0, value.rank() - 1)); }
  int64_t size_in(size_t run, const Expr& extent) const {
    return evaluate(extent, std::span(sizes_).subspan(run, 1));
  }
  int64_t count_of(const Shape& shape) const { return size_in(0, element_count(shape)); }
  static bool is_never_empty(const Expr& extent) { return is_nonnegative(extent - 1); }

  Tensor zeros(ElementType type, const Shape& shape, size_t run) const {
    std::vector<int64_t> sizes;
    for (const Expr& extent : shape) sizes.push_back(size_in(run, extent));
    return Tensor::zeros(type, sizes);
  }

  Tensor random_floats(const Shape& shape, size_t run, double scale) {
    Tensor tensor = zeros(ElementType::float32, shape, run);
    for (int64_t position = 0; position < tensor.size(); ++position) {
      const double draw = static_cast<double>(between(-1000, 1000)) * scale / 1000;
      tensor.set(position, Literal::from_double(tensor.type, draw));
    }
    return tensor;
  }

  Value parameter(ElementType type, const Shape& shape) {
    graph::Graph& graph = builder_.graph();
    return {builder_, graph.parameter(fmt::format("x{}", runs_[0].size() - 1), {type, shape})};
  }

  Value input(const Shape& shape, double scale = 1) {
    for (size_t run = 0; run < runs_.size(); ++run) {
      runs_[run].push_back(random_floats(shape, run, scale));
    }
    return parameter(ElementType::float32, shape);
  }

  Value weights(const Shape& shape, int64_t depth) {
    const double scale = 1 / std::sqrt(static_cast<double>(depth + 1));
    if (!ops::fixed_sizes(shape) || chance(15)) return input(shape, scale);
    return {builder_, random_floats(shape, 0, scale)};
  }

  /// Positions in an axis, with duplicates and negative ones, as an input or a constant.
  Value indices(const Shape& shape, const Expr& extent) {
    const auto draw = [&](size_t run) {
      Tensor tensor = zeros(ElementType::int64, shape, run);
      const int64_t size = size_in(run, extent);
      for (int64_t position = 0; position < tensor.size(); ++position) {
        tensor.set(position, Literal::from_integer(tensor.type, between(-size, size - 1)));
      }
      return tensor;
    };
    if (ops::fixed_sizes(shape) && extent.constant() && chance(30)) return {builder_, draw(0)};
    for (size_t run = 0; run < runs_.size(); ++run) runs_[run].push_back(draw(run));
    const Value drawn = parameter(ElementType::int64, shape);
    if (shape.empty() || !is_never_empty(shape[0]) || chance(85)) return drawn;
    // A table may be updated too, and be read in either state.
    const Value first = ops::slice(drawn, 0, 0, 1);
    const Value later = ops::scatter_points(drawn, indices({1, 1}, shape[0]), first, std::nullopt);
    output(moved(later));
    return chance(50) ? later : drawn;
  }

  void output(const Value& value) {
    builder_.graph().output(fmt::format("y{}", builder_.graph().outputs().size()), value.node());
  }

  Value moved(const Value& value) {
    builder_.graph().mark_moved(value.node());
    return value;
  }

  /// Lets later steps and outputs read a value from the middle of this one.
  Value kept(const Value& value) {
    if (value.rank() >= 2 && chance(30)) values_.insert(values_.end() - 1, value);
    return value;
  }

  Value step(const Value& value) {
    const int64_t kind = between(0, 99);
    if (kind < 22) return compute(value);
    if (kind < 42) return rearranged(chance(50) ? rearranged(value) : value);
    if (kind < 50) return chance(50) ? compute(concatenated(value)) : concatenated(value);
    if (kind < 57) return dense_block(value);
    if (kind < 64) return shuffle_units(value);
    if (kind < 71) return sliced_projection(value);
    if (kind < 86) return updated(chance(50) ? updated(value) : value);
    return kind < 95 ? through_cache(value) : across_control(value);
  }

  /// A value of that shape: an earlier one if there is one.
  Value partner(const Shape& shape) {
    std::vector<Value> alike;
    std::ranges::copy_if(values_, std::back_inserter(alike),
                         [&](const Value& other) { return other.shape() == shape; });
    return !alike.empty() && chance(85) ? pick(alike) : input(shape);
  }

  /// A product over the last axis.
  Value projected(const Value& value, const Expr& width) {
    const Shape shape = {value.size(-1), width};
    return ops::matrix_product(value, weights(shape, size_in(0, shape[0])));
  }

  /// A convolution, or for a matrix a product, which gives axis 1 this size.
  Value mixed(const Value& value, const Expr& width) {
    if (value.rank() == 2) return projected(value, width);
    const int64_t taps = count_of(value.shape()) < 1500 ? pick({1, 3}) : 1;
    const bool is_depthwise = width == value.size(1) && width.constant() > 0 && chance(25);
    Shape shape(value.rank(), 1);
    shape[0] = width;
    shape[1] = is_depthwise ? 1 : value.size(1);
    ops::Window window(value.rank() - 2);
    if (is_never_empty(value.size(-1))) {
      shape.back() = taps;
      window.back() = {.size = taps, .before = taps / 2, .after = taps / 2};
    }
    const Value filters = weights(shape, size_in(0, shape[1]) * taps);
    return ops::convolve(value, filters, window, is_depthwise ? size_in(0, width) : 1);
  }

  /// Keeps the shape.
  Value transformed(const Value& value) {
    const int64_t kind = between(0, 9);
    const auto is_cheap = [&](int axis) {
      return count_of(value.shape()) * size_in(0, value.size(axis)) <= kMostTerms;
    };
    if (chance(4)) return across_control(value);
    if (kind < 2 && is_cheap(-1)) return projected(value, value.size(-1));
    if (kind < 4 && is_cheap(1)) return ops::maximum(mixed(value, value.size(1)), 0);
    if (kind < 5) return ops::softmax(value, {any_axis(value)});
    if (kind < 6) return value - ops::sum(value, {any_axis(value)}, true) * 0.02;
    if (kind < 7) return ops::scan(Operation::maximum, value, any_axis(value));
    if (kind < 9) return (value + partner(value.shape())) * 0.75;
    return ops::hyperbolic_tangent(value);
  }

  Value compute(const Value& value) {
    const int width = pick({3, 8, 16, 40});
    if (count_of(value.shape()) * width > kMostTerms || chance(50)) return transformed(value);
    return chance(50) ? projected(value, width) : mixed(value, width);
  }

  Value reshaped(const Value& value, int axis) {
    Shape shape = value.shape();
    if (axis + 1 < value.rank() && value.rank() > 2 && chance(60)) {
      shape[axis] = shape[axis] * shape[axis + 1];
      shape.erase(shape.begin() + axis + 1);
    }
    const int factor = pick({1, 2, 2, 3, 4});
    if (const auto rest = exact_quotient(shape[axis], factor); rest && chance(60)) {
      shape[axis] = *rest;
      shape.insert(shape.begin() + axis + between(0, 1), factor);
    }
    return ops::reshape(value, shape);
  }

  Value rearranged(const Value& value) {
    const int axis = any_axis(value);
    const Expr extent = value.size(axis);
    Shape before(value.rank(), 0);
    Shape after(value.rank(), 0);
    const int64_t kind = between(0, 11);
    if (kind < 3) return moved(ops::move_axis(value, axis, any_axis(value)));
    if (kind < 6) return moved(reshaped(value, axis));
    if (kind < 7) return moved(ops::reverse(value, axis));
    if (kind < 8) {
      const int64_t start = between(0, size_in(0, extent) / 2);
      return moved(ops::clamped_slice(value, axis, start, extent, pick({1, 1, 2})));
    }
    if (kind < 9 || !is_never_empty(extent)) {
      Shape repeats(value.rank(), 1);
      repeats[axis] = 2;
      return moved(ops::tile(value, repeats));
    }
    if (kind < 10) {
      before[axis] = between(0, 2);
      after[axis] = between(0, 2);
      return moved(ops::pad(value, before, after, static_cast<ops::PadMode>(between(0, 3))));
    }
    const Shape shape = value.rank() > 2 && chance(40) ? Shape() : Shape{between(1, 5)};
    return moved(ops::gather(value, indices(shape, extent), axis));
  }

  Value concatenated(const Value& value) {
    std::vector<Value> parts = {chance(60) ? kept(transformed(value)) : value};
    for (int64_t more = between(1, 2); more > 0; --more) {
      const Value other = chance(50) ? partner(value.shape()) : parts.back();
      parts.push_back(chance(15) ? updated(other) : chance(70) ? kept(transformed(other)) : other);
    }
    if (chance(30)) std::ranges::reverse(parts);
    return moved(ops::concatenate(parts, any_axis(value)));
  }

  /// Each layer reads all earlier ones.
  Value dense_block(Value value) {
    if (count_of(value.shape()) > 3000) return value;
    for (int64_t layers = between(1, 3); layers > 0; --layers) {
      const Value next = ops::maximum(mixed(value, pick({4, 8, 16})), 0);
      value = kept(moved(ops::concatenate({value, next}, 1)));
    }
    return value;
  }

  /// Half of the channels pass by a layer, and are then interleaved with its results.
  Value shuffle_units(Value value) {
    const auto half = exact_quotient(value.size(1), 2);
    if (!half) return value;
    const Shape shape = value.shape();
    const Shape groups = ops::join({shape[0], 2, *half}, ops::part(shape, 2));
    for (int64_t units = between(1, 4); units > 0; --units) {
      const Value passed = moved(ops::slice(value, 1, 0, *half));
      const Value changed = transformed(moved(ops::slice(value, 1, *half, *half)));
      value = moved(ops::reshape(moved(ops::concatenate({passed, changed}, 1)), groups));
      value = kept(moved(ops::reshape(moved(ops::move_axis(value, 1, 2)), shape)));
    }
    return value;
  }

  /// One product gives several wide parts, as for queries, keys and values, or for a gate.
  Value sliced_projection(const Value& value) {
    const int64_t width = pick({64, 64, 72, 96});
    const int64_t count = between(2, 3);
    if (count_of(value.shape()) * width * count > 2 * kMostTerms) return value;
    if (count_of(ops::part(value.shape(), 0, value.rank() - 1)) > 64) return value;
    const int last = value.rank() - 1;
    const Value whole = projected(value, width * count);
    Value result;
    for (int64_t number = 0; number < count; ++number) {
      const int64_t overlap = number > 0 && chance(10) ? 8 : 0;
      Value part = kept(moved(ops::slice(whole, last, number * width - overlap, width)));
      if (chance(30)) {
        const Value low = moved(ops::slice(part, last, 0, width / 2));
        const Value high = moved(ops::slice(part, last, width / 2, width / 2));
        part = part + moved(ops::concatenate({-high, low}, last));
      }
      if (chance(30)) part = through_cache(part);
      result = result ? ops::sigmoid(result) * part : part;
    }
    return result;
  }

  /// Writes slices along an axis as PyTorch exports it, with that axis moved to the front and back.
  Value with_slices(const Value& base, int axis, const Value& slices) {
    const Value points = indices({slices.size(axis), 1}, base.size(axis));
    const Value front = moved(ops::move_axis(base, axis, 0));
    const Value updates = moved(ops::move_axis(slices, axis, 0));
    const auto combiner = chance(20) ? std::optional(Operation::add) : std::nullopt;
    const Value result = moved(ops::scatter_points(front, points, updates, combiner));
    return kept(moved(ops::move_axis(result, 0, axis)));
  }

  /// Keeps the shape. The updates often come from the base itself.
  Value updated(const Value& base) {
    const int axis = any_axis(base);
    if (!is_never_empty(base.size(axis))) return base;
    const Expr count = minimum(base.size(axis), pick({1, 1, 2, 3}));
    Value slices = moved(ops::slice(chance(50) ? base : partner(base.shape()), axis, 0, count));
    if (chance(60)) slices = transformed(slices);
    if (chance(70)) return with_slices(base, axis, slices);
    const Value positions = indices(slices.shape(), base.size(axis));
    return kept(moved(ops::scatter_elements(base, positions, slices, axis, std::nullopt)));
  }

  /// A branch, or a shift by an amount that is read during the run. Keeps the shape.
  Value across_control(const Value& value) {
    const Value number = indices({}, 2);
    if (chance(50)) {
      const Expr shift = builder_.extent((number * number).node(), {0, 4});
      const int axis = any_axis(value);
      Shape after(value.rank(), 0);
      after[axis] = 4;
      const Value padded = moved(ops::pad(value, Shape(value.rank(), 0), after));
      return moved(ops::slice(padded, axis, shift, value.size(axis)));
    }
    const auto side = [&](Operation operation) {
      auto graph = std::make_shared<graph::Graph>();
      graph->output("y", graph->map(operation, {graph->parameter("x", value.type())}));
      return graph;
    };
    const graph::If branch = {side(Operation::negate), side(Operation::absolute), {value.type()}};
    return {builder_,
            builder_.graph().branch(branch, {ops::less(number, 0).node(), value.node()})[0]};
  }

  /// Stores the value in a new input, returns that, and reads it. Keeps the shape.
  Value through_cache(const Value& value) {
    const int axis = any_axis(value);
    Shape shape = value.shape();
    shape[axis] = shape[axis] + between(1, 4);
    if (count_of(shape) > kMostElements) return value;
    const Value old = kept(input(shape));
    const auto read = [&](const Value& cache) {
      return moved(ops::slice(chance(50) ? cache : transformed(cache), axis, 1, value.size(axis)));
    };
    const Value entries = chance(25) ? value + read(old) : value;
    Value cache = with_slices(old, axis, entries);
    const Value first = cache;
    while (chance(25)) cache = updated(cache);
    if (chance(90)) output(cache);
    const Value result = read(cache);
    return chance(75) ? result : (result + read(chance(50) ? old : first)) * 0.75;
  }

  std::mt19937_64 random_;
  /// The open dimension in each run. The first has the largest.
  std::array<int64_t, 3> sizes_;
  bool is_open_ = false;
  Expr open_ = 4;
  ops::Builder builder_;
  std::vector<std::vector<Tensor>> runs_;
  std::vector<Value> values_;
};

}  // namespace

RandomGraph random_movement(uint64_t seed) { return Generator(seed).generate(); }

}  // namespace sessile::testing
