#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "base/error.h"
#include "index/index_map.h"

namespace sessile {
namespace {

using Values = std::vector<int64_t>;

int64_t floor_divide(int64_t dividend, int64_t divisor) {
  return static_cast<int64_t>(
      std::floor(static_cast<double>(dividend) / static_cast<double>(divisor)));
}

void enumerate(const Values& extents, const std::function<void(const Values&)>& body) {
  const int64_t count = std::reduce(extents.begin(), extents.end(), int64_t{1}, std::multiplies());
  Values point(extents.size());
  for (int64_t position = 0; position < count; ++position) {
    int64_t rest = position;
    for (size_t axis = extents.size(); axis-- > 0; rest /= extents[axis]) {
      point[axis] = rest % extents[axis];
    }
    body(point);
  }
}

/// An expression beside a direct computation of the same thing.
struct Twin {
  Expr expression;
  std::function<int64_t(const Values& symbols, const Values& variables)> value;
};

class RandomExpressions {
 public:
  explicit RandomExpressions(unsigned seed) : random_(seed) {
    for (int axis = 0; axis < 3; ++axis) shape_.push_back(size().expression);
  }

  const Shape& shape() const { return shape_; }
  int below(int limit) { return static_cast<int>(random_() % limit); }

  Twin size() {
    const int scale = 1 + below(6);
    const int number = below(4);
    if (number >= 2) return {scale, [=](const Values&, const Values&) { return scale; }};
    const int offset = below(2);
    return {Expr::symbol(number, "", {1, 100}) * (1 + (scale % 2)) + offset,
            [=](const Values& symbols, const Values&) {
              return (symbols[number] * (1 + (scale % 2))) + offset;
            }};
  }

  Twin next(int depth) {
    if (depth == 0) {
      const int axis = below(4);
      if (axis == 3) return combine(size(), size(), std::minus(), std::minus());
      return {Expr::variable(axis, shape_[axis]),
              [=](const Values&, const Values& variables) { return variables[axis]; }};
    }
    const auto modulo = [](int64_t a, int64_t b) { return a - (floor_divide(a, b) * b); };
    const Twin left = next(depth - 1);
    switch (below(9)) {
      case 0:
        return combine(left, size(), std::divides(), floor_divide);
      case 1:
        return combine(left, size(), std::modulus(), modulo);
      case 2:
        return combine(left, next(below(depth)), minimum, std::ranges::min);
      case 3:
        return combine(left, next(below(depth)), maximum, std::ranges::max);
      case 4:
        return combine(left, next(below(depth)), std::minus(), std::minus());
      case 5:
        return combine(left, size(), std::multiplies(), std::multiplies());
      default:
        return combine(combine(left, size(), std::multiplies(), std::multiplies()),
                       next(below(depth)), std::plus(), std::plus());
    }
  }

 private:
  static Twin combine(const Twin& left, const Twin& right, auto symbolic, auto direct) {
    return {symbolic(left.expression, right.expression),
            [=](const Values& symbols, const Values& variables) -> int64_t {
              return direct(left.value(symbols, variables), right.value(symbols, variables));
            }};
  }

  std::mt19937 random_;
  Shape shape_;
};

Values sizes_of(const Shape& shape, const Values& symbols) {
  Values sizes;
  for (const Expr& extent : shape) sizes.push_back(evaluate(extent, symbols));
  return sizes;
}

TEST(Index, RandomExpressionsAgreeWithEnumeration) {
  for (unsigned seed = 0; seed < 4000; ++seed) {
    RandomExpressions random(seed);
    const Twin twin = random.next(1 + random.below(5));
    const Interval interval = twin.expression.interval();
    const int shift = random.below(20) - 10;
    const bool proved = is_nonnegative(twin.expression + shift);
    const Values symbols = {1 + random.below(4), 1 + random.below(4)};
    enumerate(sizes_of(random.shape(), symbols), [&](const Values& point) {
      const int64_t expected = twin.value(symbols, point);
      ASSERT_EQ(evaluate(twin.expression, symbols, point), expected);
      ASSERT_TRUE(interval.lower <= expected && expected <= interval.upper);
      ASSERT_TRUE(!proved || expected + shift >= 0);
    });
    ASSERT_FALSE(HasFailure()) << "seed " << seed << ": " << to_string(twin.expression);
  }
}

/// Composes random reshapes and transposes, and moves real elements alongside.
TEST(Index, ComposedMapsAgreeWithEnumeration) {
  for (unsigned seed = 0; seed < 500; ++seed) {
    RandomExpressions random(seed);
    const Values symbols = {1 + random.below(3), 1 + random.below(3)};
    Shape factors = random.shape();
    factors.push_back(random.size().expression);
    Shape shape = factors;
    Expr source = flatten(axis_variables(shape), shape);
    Values elements(evaluate(element_count(shape), symbols));
    std::iota(elements.begin(), elements.end(), 0);
    const auto compose = [&](const Shape& outer, const Coordinates& coordinates) {
      Substitution values;
      for (int axis = 0; axis < std::ssize(shape); ++axis) values[axis] = coordinates[axis];
      source = substitute(source, values);
      shape = outer;
    };
    for (int step = 0; step < 3; ++step) {
      std::swap(factors[random.below(4)], factors[random.below(4)]);
      const auto middle = factors.begin() + 1 + random.below(3);
      const Shape matrix = {element_count({factors.begin(), middle}),
                            element_count({middle, factors.end()})};
      compose(matrix, unflatten(flatten(axis_variables(matrix), matrix), shape));
      const Shape transposed = {matrix[1], matrix[0]};
      compose(transposed, {axis_variables(transposed)[1], axis_variables(transposed)[0]});
      const Values sizes = sizes_of(shape, symbols);
      Values moved;
      enumerate(sizes, [&](const Values& point) {
        moved.push_back(elements[(point[1] * sizes[0]) + point[0]]);
        ASSERT_EQ(evaluate(source, symbols, point), moved.back());
      });
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ": " << to_string(source);
      elements = moved;
    }
  }
}

TEST(Index, ReshapesCancel) {
  const Expr batch = Expr::symbol(0, "batch");
  const Expr height = Expr::symbol(1, "height") / 2 + 1;
  for (const Shape& shape :
       {Shape{2, 3, 4, 5}, Shape{batch, 12, batch, 64}, Shape{batch, 3, height, 7}}) {
    const Coordinates axes = axis_variables(shape);
    EXPECT_EQ(to_string(unflatten(flatten(axes, shape), shape)), to_string(axes));
    const Expr position = Expr::variable(0, element_count(shape));
    EXPECT_EQ(to_string(flatten(unflatten(position, shape), shape)), "i0");
  }
}

TEST(Index, InvertsOnlyWhatCountsThroughTheRange) {
  const Expr length = Expr::symbol(0, "length");
  const Coordinates axes = axis_variables({3, length});
  const Expr value = Expr::variable(7, length * 3);
  const Expr coordinate = axes[0] * length + axes[1];
  EXPECT_EQ(substitute(coordinate, invert(coordinate, length * 3, value).value_or(Substitution())),
            value);
  EXPECT_FALSE(invert(coordinate + 1, length * 3, value));
  EXPECT_FALSE(invert(axes[0] + axes[1], length + 2, value));
  EXPECT_FALSE(invert(axes[0], 4, value));
}

TEST(Index, ProvesBoundsOfTiles) {
  const Expr length = Expr::symbol(0, "length");
  const Expr tile = Expr::variable(0, ceiling_divide(length, 8));
  const Expr inner = Expr::variable(1, minimum(8, length - tile * 8));
  EXPECT_TRUE(is_nonnegative(length - 1 - (tile * 8 + inner)));
  EXPECT_TRUE(is_nonnegative(length - 1 - tile * 8));
  EXPECT_FALSE(is_nonnegative(length - 8 - tile * 8));
  EXPECT_EQ(minimum(minimum(length, 512), length), minimum(512, length));
}

TEST(Index, OverflowIsAnError) { EXPECT_THROW(Expr(int64_t{1} << 40) * (int64_t{1} << 40), Error); }

}  // namespace
}  // namespace sessile
