// NonMaxSuppression, with a row for each class of each image. Boxes under the threshold go first.
// The others are sorted, and taken a block at a time.

#include "frontend/onnx/registry.h"
#include "ops/control_flow.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"
#include "ops/sorting.h"

namespace sessile::onnx {
namespace {

using namespace ops;

constexpr int64_t kBoxesInBlock = 64;

/// The positions at which each row of a matrix is true. Shorter rows are filled out with -1.
Value true_in_rows(const Value& flags) {
  Builder& builder = flags.builder();
  const Value ones = cast(flags, ElementType::int32);
  const Value longest = reduce(Operation::maximum, sum(ones, {1}, false), {0}, true);
  const Expr width = sizes_of(maximum(longest, 0.0))[0];
  const Value slots = scan(Operation::add, ones, 1) * ones;
  const Value packed =
      scatter_window(broadcast_to(index_scalar(builder, -1), {flags.size(0), width + 1}),
                     broadcast_to(positions_along(builder, flags.size(1)), flags.shape()),
                     {{axis_variables(flags.shape())[0]}, {0, slots, width}}, std::nullopt);
  return slice(packed, 1, 1, width);
}

/// The rows of a matrix that are true anywhere, and `true_in_rows` of those. Few elements are true,
/// so whole blocks are ruled out first.
std::pair<Value, Value> sparse_positions(const Value& flags) {
  constexpr int64_t kBlock = 16;
  const Value blocks = in_blocks(flags, ceiling_divide(flags.size(1), kBlock), kBlock);
  const Value has_any = reduce(Operation::maximum, blocks, {2}, false);
  const Value rows = true_positions(reduce(Operation::maximum, has_any, {1}, false));
  const Value chosen = unsqueeze(true_in_rows(gather(has_any, rows, 0)), {2});
  const Shape shape = {rows.size(0), chosen.size(1), kBlock};
  const Value kept = gather_window(blocks, shape,
                                   {{0, along_axis(rows, 0, 3), blocks.size(0) - 1},
                                    {0, chosen, blocks.size(1) - 1},
                                    {axis_variables(shape)[2]}});
  const Value found =
      true_in_rows(reshape(kept & ~less(chosen, 0.0), {shape[0], shape[1] * kBlock}));
  const Value block = found / kBlock;
  const Value positions = (along_rows(squeeze(chosen, {2}), block) - block) * kBlock + found;
  return {rows, select(less(found, 0.0), found, positions)};
}

/// The low and the high edge along one side, then along the other.
using Boxes = std::vector<Value>;

Boxes boxes_at(Boxes boxes, const Value& positions) {
  for (Value& edge : boxes) edge = along_rows(edge, positions);
  return boxes;
}

/// For all pairs of each row, as [row, first, second].
Value overlap_too_much(const Boxes& first, const Boxes& second, const Value& limit) {
  // These take one instruction, where one that hands a NaN on takes three.
  const auto lower = [](const Value& a, const Value& b) { return select(less(a, b), a, b); };
  const auto higher = [](const Value& a, const Value& b) { return select(less(b, a), a, b); };
  const auto overlap = [&](size_t low) {
    const Value length = lower(unsqueeze(first[low + 1], {2}), unsqueeze(second[low + 1], {1})) -
                         higher(unsqueeze(first[low], {2}), unsqueeze(second[low], {1}));
    return higher(length, scalar_like(length, 0));
  };
  const auto area = [](const Boxes& box, int axis) {
    return unsqueeze((box[1] - box[0]) * (box[3] - box[2]), {axis});
  };
  const Value shared = overlap(0) * overlap(2);
  return less(limit, shared / (area(first, 2) + area(second, 1) - shared));
}

Value any(const Value& flags, const std::vector<int>& axes) {
  return reduce(Operation::maximum, flags, axes, false);
}

/// A box stays unless an earlier one that stays conflicts with it. Each round settles at least one
/// more, and a few rounds mostly settle all.
Value survivors(const Value& alive, const Value& conflicts) {
  const auto round = [](Builder&, const std::vector<Value>& arguments) {
    const Value stays = arguments[2] & ~any(arguments[3] & unsqueeze(arguments[1], {1}), {2});
    return std::vector{any(~equal(stays, arguments[1]), {0, 1}), stays};
  };
  return repeat(index_scalar(alive.builder(), kBoxesInBlock), {}, {alive}, {alive, conflicts},
                round)[0];
}

/// Carries the positions that each row has taken, and their count. Places that are still empty
/// repeat the best box, which every row takes.
std::vector<Value> take_block(Builder& builder, const std::vector<Value>& arguments) {
  const Value& taken = arguments[1];
  const Value& count = arguments[2];
  const Value& lengths = arguments[3];
  const Value& limit = arguments[4];
  const Boxes all(arguments.begin() + 5, arguments.end());
  const Shape shape = {taken.size(0), kBoxesInBlock};
  const Value members = positions_along(builder, kBoxesInBlock);
  const Value positions = broadcast_to(arguments[0] * kBoxesInBlock + members, shape);
  const Boxes block = boxes_at(all, positions);

  const Value most = index_scalar(builder, taken.size(1));
  const Expr filled = sizes_of(reduce(Operation::maximum, count, {0, 1}, false))[0];
  const Boxes earlier = boxes_at(all, slice(taken, 1, 0, minimum(filled, taken.size(1))));
  const Value stays =
      survivors(less(positions, lengths) & ~any(overlap_too_much(block, earlier, limit), {2}),
                overlap_too_much(block, block, limit) & less(members, along_axis(members, 0, 2)));

  const Value reached = count + scan(Operation::add, cast(stays, ElementType::int64), 1);
  const Value total = minimum(slice(reached, 1, kBoxesInBlock - 1, 1), most);
  const std::vector<Place> places = {{axis_variables(shape)[0]},
                                     {0, reached - 1.0, taken.size(1) - 1}};
  return {any(less(total, most) & less((arguments[0] + 1.0) * kBoxesInBlock, lengths), {0, 1}),
          scatter_window(taken, positions, places, std::nullopt, stays & ~less(most, reached)),
          total};
}

Boxes boxes_from(const std::function<Value(int)>& column, bool is_centred) {
  Boxes boxes;
  for (const int side : {0, 1}) {
    const Value first = is_centred ? column(side) - column(side + 2) / 2.0 : column(side);
    const Value second = is_centred ? column(side) + column(side + 2) / 2.0 : column(side + 2);
    boxes.insert(boxes.end(), {minimum(first, second), maximum(first, second)});
  }
  return boxes;
}

Value suppress(Call& call) {
  Builder& builder = call.builder();
  const Value given = call.input(1);
  if (given.rank() != 3) fail("expected scores of rank 3, found {}", describe(given));
  expect_float(given);
  const Expr& count = given.size(2);
  const Value scores = reshape(given, {given.size(0) * given.size(1), count});
  const Value boxes = widen(conform(call.input(0), {given.size(0), count, 4}, "the boxes"));
  const auto setting = [&](int position, const Value& zero) {
    const Value value = call.optional_input(position);
    return value ? cast(as_scalar(value), zero.element()) : zero;
  };
  const auto [rows, passed] = sparse_positions(
      call.optional_input(4) ? less(setting(4, scalar_like(scores, 0)), scores)
                             : broadcast_to(boolean_scalar(builder, true), scores.shape()));
  const Shape shape = passed.shape();
  const Value row = along_axis(rows, 0, 2);
  const Value is_real = ~less(passed, 0.0);
  const Value keys = sorting_keys(
      gather_window(scores, shape, {{0, row, scores.size(0) - 1}, {0, passed, count - 1}}));
  const Value candidates =
      along_rows(passed, top_positions(select(is_real, keys, 0.0), 1, shape[1], true));

  const Value classes = index_scalar(builder, given.size(1));
  const auto column = [&](int position) {
    const Place image = {0, row / classes, given.size(0) - 1};
    return gather_window(boxes, shape, {image, {0, candidates, count - 1}, {position}});
  };
  std::vector<Value> invariants = boxes_from(column, call.flag("center_point_box"));
  invariants.insert(invariants.begin(), {sum(cast(is_real, ElementType::int64), {1}, true),
                                         setting(3, scalar_like(boxes, 0))});
  const Value zero = index_scalar(builder, 0);
  const Expr most = minimum(
      sizes_of(maximum(minimum(setting(2, zero), index_scalar(builder, count)), 0.0))[0], shape[1]);
  const std::vector<Value> results =
      repeat({}, less(zero, index_scalar(builder, most)),
             {broadcast_to(zero, {shape[0], most}), broadcast_to(zero, {shape[0], 1})}, invariants,
             take_block);

  const auto flat = [](const Value& all) { return reshape(all, {element_count(all.shape())}); };
  const Value chosen = true_positions(flat(less(positions_along(builder, most), results[1])));
  const Value owner = gather(rows, chosen / index_scalar(builder, most), 0);
  return concatenate(
      {unsqueeze(owner / classes, {1}), unsqueeze(map(Operation::remainder, {owner, classes}), {1}),
       unsqueeze(gather(flat(along_rows(candidates, results[0])), chosen, 0), {1})},
      1);
}

}  // namespace

void add_suppression(Registry& registry) { registry.add("NonMaxSuppression", suppress); }

}  // namespace sessile::onnx
