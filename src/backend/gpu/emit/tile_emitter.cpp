#include "backend/gpu/emit/tile_emitter.h"

#include <algorithm>

#include "backend/gpu/schedule/accesses.h"
#include "plan/ir/arithmetic.h"

namespace sessile::gpu {
namespace {

constexpr int kStoresInFlight = 4;

}  // namespace

std::vector<Run> TileEmitter::multiply(const std::vector<Run>& held) {
  const int64_t top = builder_.shared_top();
  Pipeline pipeline(builder_, ceiling_divide(count_of(product_.depths), tiling_.depth), tiling_);
  const auto feed = [&](const plan::Scalar& operand, const std::vector<Expr>& sides, int side,
                        const Expr& origin) {
    return pipeline.feed(
        {builder_, operand, sides, product_.depths, side, tiling_},
        [origin, depth = tiling_.depth](const Expr& step) { return Corner{origin, step * depth}; });
  };
  const Ring left =
      held.empty() ? feed(product_.left, product_.rows, tiling_.rows, row_) : lay_out(held);
  const Ring right = feed(product_.right, product_.columns, tiling_.columns, column_);
  const auto multiplier = make_multiplier(builder_, tiling_, left.layout, right.layout);
  pipeline.run([&](const Expr& step) {
    const Value left_tile = left.tile(builder_, step);
    multiplier->multiply(left_tile, right.tile(builder_, step));
  });
  builder_.barrier();
  builder_.release(top);
  return multiplier->sums();
}

std::vector<Run> TileEmitter::multiply_held(const std::vector<Run>& held, const Ring& right) {
  const auto multiplier = make_multiplier(
      builder_, tiling_, {product_.left->type, tiling_.rows, tiling_.depth}, right.layout);
  multiplier->multiply_held(held, right.start);
  return multiplier->sums();
}

Ring TileEmitter::lay_out(const std::vector<Run>& held) {
  const int depth = tiling_.depth;
  const auto steps = static_cast<int>(estimate(ceiling_divide(count_of(product_.depths), depth)));
  const Ring ring = take_ring(builder_, {product_.left->type, tiling_.rows, depth}, steps);
  for (const Run& run : held) {
    builder_.where({steps * depth - 1 - run.column}, [&] {
      const Value tile = ring.tile(builder_, run.column / depth);
      builder_.store(
          builder_.offset(tile, ring.layout.position(builder_, run.row, run.column % depth)),
          builder_.cast(run.values, ring.layout.type));
    });
  }
  return ring;
}

std::vector<Run> TileEmitter::stored_values(plan::Stage stage, std::vector<Run> sums) {
  auto [row, column] = flatten_stores(stage, product_);
  const Expr columns = extent_of(column);
  const loop::Lanes lanes = split_lanes(stage, column, builder_.type_of(sums[0].values).lanes);
  builder_.bind(lanes.variable, builder_.integer(0));
  plan::Scalar stored = stage.stores[0].value;
  if (is(stored, Operation::cast) && stored->operands[0]->type == product_.sum_type)
    stored = plan::Scalar(stored->operands[0]);
  for (auto& [at_row, at_column, values] : sums) {
    builder_.bind(row, builder_.index(minimum(row_ + at_row, extent_of(row) - 1)));
    builder_.bind(column, builder_.index(minimum(at_column / lanes.count, extent_of(column) - 1)));
    values = builder_.broadcast(builder_.evaluate({stored}, lanes, values)[0], lanes.count);
    values = builder_.cast(values, product_.sum_type);
    if (!is_nonnegative(columns - 1 - at_column)) {
      values = builder_.select(builder_.holds({columns - 1 - at_column}), values,
                               builder_.like(values, 0));
    }
  }
  return sums;
}

void TileEmitter::run_stores(plan::Stage stage, const std::vector<Run>& runs) {
  // Passing through shared memory lets the stores be one short loop of wide accesses.
  const int pitch = tiling_.columns + kSumPadding;
  const Value sums =
      builder_.take_shared(product_.sum_type, int64_t{tiling_.rows} * pitch, kVectorBytes);
  for (const Run& run : runs)
    builder_.store(builder_.offset(sums, builder_.index(run.row * pitch + run.column)),
                   builder_.cast(run.values, product_.sum_type));
  builder_.barrier();

  auto [row, column] = flatten_stores(stage, product_);
  const Expr rows = extent_of(row);
  const Expr columns = extent_of(column);
  const int most = std::max(1, tiling_.rows * tiling_.columns / builder_.threads());
  const loop::Lanes lanes =
      split_lanes(stage, column, std::min(most, widest_lanes(accesses_of(stage), column)));
  builder_.bind(lanes.variable, builder_.integer(0));

  const int rounds = most / lanes.count;
  builder_.loop(
      builder_.integer(0), builder_.integer(rounds),
      [&](Value round) {
        const Expr start =
            (builder_.variable_for(round, rounds) * builder_.threads() + builder_.thread()) *
            lanes.count;
        const Expr at_row = start / tiling_.columns;
        const Expr at_column = start % tiling_.columns;
        builder_.where({rows - 1 - row_ - at_row, columns - 1 - column_ - at_column}, [&] {
          builder_.bind(row, builder_.index(row_ + at_row));
          builder_.bind(column, builder_.index((column_ + at_column) / lanes.count));
          const Value reduced = builder_.load(
              builder_.offset(sums, builder_.index(at_row * pitch + at_column)), lanes.count);
          builder_.store_results(stage.stores, lanes, reduced);
        });
      },
      kStoresInFlight);
}

}  // namespace sessile::gpu
