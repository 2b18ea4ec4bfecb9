#include "ops/sorting.h"

#include <bit>

#include "base/error.h"
#include "ops/control_flow.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::ops {
namespace {

/// Rows up to this length are ordered by comparing all pairs.
constexpr int64_t kLongestCounted = 400;

Shape with_last(const Value& rows, const Shape& sizes) {
  return join(part(rows.shape(), 0, rows.rank() - 1), sizes);
}

/// Whether, in a row of this length, the element on the last axis precedes that on the one before.
Value is_earlier(Builder& builder, const Expr& length) {
  const auto positions = [&](int axis) {
    return cast(positions_along(builder, length, axis, 2), ElementType::int32);
  };
  return less(positions(1), positions(0));
}

// The functions below give positions in each row, of the largest key first. Ties go to the first.

/// A key's place is the number that come before it.
Value order_by_counting(const Value& keys) {
  Builder& builder = keys.builder();
  const int last = keys.rank() - 1;
  const Value own = unsqueeze(keys, {last + 1});
  const Value other = unsqueeze(keys, {last});
  const Value precedes =
      less(own, other) | (equal(own, other) & is_earlier(builder, keys.size(last)));
  const Value places = sum(cast(precedes, ElementType::int32), {last + 1}, false);
  const Value positions = broadcast_to(positions_along(builder, keys.size(last)), keys.shape());
  std::vector<Place> targets;
  for (const Expr& variable : axis_variables(keys.shape())) targets.push_back({variable});
  targets[last] = {0, places, keys.size(last) - 1};
  return scatter_window(positions, positions, targets, std::nullopt);
}

/// One pass of a radix sort over [row, tile, word], by the byte at `shift`. A word's place is the
/// number with a smaller byte, and with the same one in earlier tiles and earlier in its own.
Value distribute(const Value& words, const Value& shift) {
  constexpr int64_t kBytes = 256;
  Builder& builder = words.builder();
  const Shape& shape = words.shape();
  const Coordinates at = axis_variables(shape);
  const Value bytes = cast(map(Operation::shift_right, {words, shift}), ElementType::uint8);
  const Value is_ahead =
      equal(unsqueeze(bytes, {3}), unsqueeze(bytes, {2})) & is_earlier(builder, shape[2]);
  const Value in_tile = sum(cast(is_ahead, ElementType::uint8), {3}, false);

  const Value zero = scalar(builder, {ElementType::uint32, 0});
  const std::vector<Place> bins = {{at[0]}, {at[1]}, {0, bytes, kBytes - 1}};
  const Value counts = scatter_window(broadcast_to(zero, {shape[0], shape[1], kBytes}),
                                      broadcast_to(zero + 1.0, shape), bins, Operation::add);
  const Value totals = sum(counts, {1}, true);
  const Value starts =
      (scan(Operation::add, totals, 2) - totals) + (scan(Operation::add, counts, 1) - counts);
  const Value places = gather_window(starts, shape, bins) + cast(in_tile, ElementType::uint32);

  const Expr length = shape[1] * shape[2];
  const Value moved = scatter_window(broadcast_to(scalar_like(words, 0), {shape[0], length}), words,
                                     {{at[0]}, {0, places, length - 1}}, std::nullopt);
  return view(moved, shape, {at[0], at[1] * shape[2] + at[2]});
}

/// A radix sort of 32-bit keys, each in one word with its position.
Value order_by_bytes(const Value& keys) {
  constexpr int64_t kTile = 128;
  constexpr int kKeyBits = 32;
  Builder& builder = keys.builder();
  const Expr& length = keys.size(-1);
  builder.require(int64_t{UINT32_MAX} - kTile - length,
                  "a row of 2^32 elements is too long to sort");
  const Expr rows = element_count(with_last(keys, {}));
  const Value tiles =
      in_blocks(reshape(keys, {rows, length}), ceiling_divide(length, kTile), kTile);
  const Shape& shape = tiles.shape();
  const Coordinates at = axis_variables(shape);
  const Value high = cast(~tiles, ElementType::uint64);
  const Value words =
      map(Operation::shift_left, {high, scalar_like(high, kKeyBits)}) |
      cast(index_tensor(builder, shape, at[1] * shape[2] + at[2]), ElementType::uint64);
  const auto pass = [](Builder& inner, const std::vector<Value>& arguments) {
    const Value shift = cast(arguments[0] * 8.0 + kKeyBits, ElementType::uint64);
    return std::vector{boolean_scalar(inner, true), distribute(arguments[1], shift)};
  };
  const Value sorted = repeat(index_scalar(builder, kKeyBits / 8), {}, {words}, {}, pass)[0];
  const Coordinates point = axis_variables(keys.shape());
  const Expr row = flatten(part(point, 0, keys.rank() - 1), with_last(keys, {}));
  const Value positions =
      view(sorted, keys.shape(), {row, point.back() / kTile, point.back() % kTile});
  return cast(cast(positions, ElementType::uint32), ElementType::int64);
}

Value order_by_radix(const Value& keys) {
  if (keys.element() == ElementType::uint32) return order_by_bytes(keys);
  const Value by_low = order_by_bytes(cast(keys, ElementType::uint32));
  const Value high = map(Operation::shift_right, {along_rows(keys, by_low), scalar_like(keys, 32)});
  return along_rows(by_low, order_by_bytes(cast(high, ElementType::uint32)));
}

Value order(const Value& keys) {
  const Expr& length = keys.size(-1);
  if (is_nonnegative(kLongestCounted - length)) return order_by_counting(keys);
  if (is_nonnegative(length - kLongestCounted)) return order_by_radix(keys);
  const auto by = [](Value (*method)(const Value&)) {
    return [method](Builder&, const std::vector<Value>& given) {
      return std::vector{method(given[0])};
    };
  };
  return branch(less(index_scalar(keys.builder(), length), kLongestCounted), {keys},
                by(order_by_counting), by(order_by_radix))[0];
}

/// About the square root of the row's length over the count, or zero where blocks would not pay.
int64_t block_for(const Expr& length, const Expr& count, bool may_guess) {
  constexpr int64_t kShortRow = 64;
  constexpr int64_t kLeastRatio = 16;
  const auto wanted = count.constant();
  if (!wanted || *wanted == 0 || is_nonnegative(kShortRow - length)) return 0;
  const auto fixed = length.constant();
  if (!fixed) return may_guess ? 32 : 0;
  const auto ratio = static_cast<uint64_t>(*fixed / *wanted);
  return ratio < kLeastRatio ? 0 : int64_t{1} << (std::bit_width(ratio) / 2);
}

/// The `count` largest keys lie in the `count` blocks with the largest maxima.
Value top_of(const Value& keys, const Expr& count, bool may_guess) {
  const int last = keys.rank() - 1;
  if (count == 1) return position_of_extreme(Operation::maximum, keys, last, false, true);
  const int64_t size = block_for(keys.size(last), count, may_guess);
  if (size == 0) return slice(order(keys), last, 0, count);
  const Expr total = ceiling_divide(keys.size(last), size);
  const Value blocks = in_blocks(keys, total, size);
  const Value best = top_of(reduce(Operation::maximum, blocks, {last + 1}, false),
                            is_nonnegative(total - count) ? count : minimum(count, total), false);
  const Value chosen = along_rows(best, order(~cast(best, ElementType::uint32)));

  const Shape shape = with_last(keys, {chosen.size(last), size});
  std::vector<Place> places;
  for (const Expr& variable : axis_variables(shape)) places.push_back({variable});
  places[last] = {0, unsqueeze(chosen, {last + 1}), total - 1};
  const Value candidates =
      reshape(gather_window(blocks, shape, places), with_last(keys, {chosen.size(last) * size}));
  const Value found = top_of(candidates, count, false);
  const Value block = found / static_cast<double>(size);
  return (along_rows(chosen, block) - block) * static_cast<double>(size) + found;
}

/// What the ordering compares, if it is a plain `<` between one function of each side.
Value key_behind(const std::vector<Value>& inputs, int axis, const Ordering& ordering,
                 const std::vector<Value>& invariants) {
  Builder& builder = inputs[0].builder();
  std::vector<Value> others = inputs;
  for (Value& other : others) other = reverse(other, axis);
  // Equal nodes are shared, so a side that stays the same cannot depend on what changes.
  const auto sides = [&](const std::vector<Value>& left, const std::vector<Value>& right) {
    const graph::NodeId verdict = ordering(left, right, invariants).node();
    const graph::Node& node = builder.graph()[verdict];
    const auto* map = node.as<graph::Map>();
    return map && map->operation == Operation::less ? node.inputs : std::vector{-1, -2};
  };
  const std::vector<graph::NodeId> same = sides(inputs, inputs);
  if (same[0] != same[1]) return {};
  const std::vector<graph::NodeId> forward = sides(inputs, others);
  const std::vector<graph::NodeId> backward = sides(others, inputs);
  if (forward[0] != same[0] || backward[1] != same[0] || forward[1] == same[0]) return {};
  const Value key(builder, same[0]);
  return key.shape() == inputs[0].shape() ? key : Value();
}

}  // namespace

Value sorting_keys(const Value& input) {
  const bool is_long = size_of(input.element()) == 8;
  const ElementType type = is_long ? ElementType::uint64 : ElementType::uint32;
  const Value top_bit = scalar(input.builder(), {type, uint64_t{1} << (is_long ? 63 : 31)});
  if (is_signed_integer(input.element())) return cast(input, type) + top_bit;
  if (!is_float(input.element())) return cast(input, type);
  const Value bits = bit_cast(widen(input), type);
  const Value keys = select(less(input, 0.0), ~bits, bits | top_bit);
  return select(equal(input, input), keys, ~scalar_like(top_bit, 0));
}

std::vector<Value> sort(const std::vector<Value>& inputs, int axis, const Ordering& ordering,
                        const std::vector<Value>& invariants) {
  Builder& builder = inputs[0].builder();
  const int rank = inputs[0].rank();
  const Expr length = inputs[0].size(axis);
  if (element_count(inputs[0].shape()) == 0 || length == 1) return inputs;
  if (const Value key = key_behind(inputs, axis, ordering, invariants)) {
    const Value positions = top_positions(key, axis, length, false);
    std::vector<Value> sorted = inputs;
    for (Value& each : sorted) each = gather_elements(each, positions, axis);
    return sorted;
  }
  // A bitonic network, in the form whose exchanges all put the smaller element first. Elements
  // without a partner then simply stay, so the length need not be a power of two.
  const auto count = std::ssize(inputs);
  // The first positions break ties. After them come the size of the blocks that are being merged,
  // and the distance between partners.
  std::vector<Value> carried = inputs;
  carried.insert(carried.end(),
                 {broadcast_to(positions_along(builder, length, axis, rank), inputs[0].shape()),
                  index_scalar(builder, 2), index_scalar(builder, 1)});
  const auto exchange = [&](Builder& inner, const std::vector<Value>& arguments) {
    const Value& block = arguments[count + 2];
    const Value& distance = arguments[count + 3];
    const Value size = index_scalar(inner, length);
    const Value own = positions_along(inner, length, axis, rank);
    const Value flipped = map(Operation::bitwise_xor,
                              {own, select(equal(distance * 2.0, block), block - 1.0, distance)});
    const Value partner = select(less(flipped, size), flipped, own);
    std::vector<Place> places;
    for (const Expr& variable : axis_variables(inputs[0].shape())) places.push_back({variable});
    places[axis] = {0, partner, length - 1};
    std::vector<Value> low;
    std::vector<Value> high;
    for (const Value& each : std::span(arguments).subspan(1, count + 1)) {
      const Value other = gather_window(each, each.shape(), places);
      low.push_back(select(less(own, partner), each, other));
      high.push_back(select(less(own, partner), other, each));
    }
    const auto precedes = [&](const std::vector<Value>& left, const std::vector<Value>& right) {
      return ordering({left.begin(), left.end() - 1}, {right.begin(), right.end() - 1},
                      {arguments.begin() + count + 4, arguments.end()});
    };
    const Value swaps =
        precedes(high, low) | (~precedes(low, high) & less(high.back(), low.back()));
    const Value takes_high = equal(swaps, less(own, partner));
    const Value is_merged = equal(distance, 1.0);
    std::vector<Value> results = {~is_merged | less(block, size)};
    for (size_t position = 0; position < low.size(); ++position)
      results.push_back(select(takes_high, high[position], low[position]));
    results.push_back(select(is_merged, block * 2.0, block));
    results.push_back(select(is_merged, block, distance / 2.0));
    return results;
  };
  std::vector<Value> sorted =
      repeat({}, boolean_scalar(builder, true), carried, invariants, exchange);
  sorted.resize(count);
  return sorted;
}

Value top_positions(const Value& input, int axis, const Expr& count, bool largest) {
  const Expr& length = input.size(axis);
  input.builder().require(length - count, fmt::format("cannot take {} elements of {}",
                                                      to_string(count), to_string(length)));
  const Value keys = sorting_keys(move_axis(input, axis, -1));
  return move_axis(top_of(largest ? keys : ~keys, count, true), -1, axis);
}

}  // namespace sessile::ops
