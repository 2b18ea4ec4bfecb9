#include "backend/gpu/tile_emitter.h"

#include <algorithm>

#include "backend/gpu/accesses.h"

namespace sessile::gpu {
namespace {

using loop::Opcode;

constexpr int kStoresInFlight = 4;

}  // namespace

TileEmitter::TileEmitter(BlockBuilder& builder, const Product& product, const Tiling& tiling,
                         const Expr& row, const Expr& column, const std::optional<Ring>& left)
    : builder_(builder),
      product_(product),
      tiling_(tiling),
      row_(row),
      column_(column),
      steps_(ceiling_divide(count_of(product.depths), tiling.depth)) {
  if (left) {
    rings_[0] = *left;
  } else {
    stagers_[0] = std::make_unique<Stager>(builder, product.left, product.rows, product.depths, row,
                                           tiling.rows, tiling);
  }
  stagers_[1] = std::make_unique<Stager>(builder, product.right, product.columns, product.depths,
                                         column, tiling.columns, tiling);
  for (const auto& [side, stager] : stagers_)
    rings_[side] = take_ring(stager->layout(), tiling.stages);
  multiplier_ = make_multiplier(builder, tiling, rings_[0].layout, rings_[1].layout);
  run_steps();
  builder.barrier();
  builder.release(0);
}

Ring TileEmitter::take_ring(const TileLayout& layout, int count) {
  return {layout, builder_.take_shared(layout.type, layout.elements() * count, layout.alignment()),
          count};
}

Value TileEmitter::tile(const Ring& ring, const Expr& step) {
  return builder_.offset(ring.start, builder_.index(step % ring.count * ring.layout.elements()));
}

void TileEmitter::for_steps(const Expr& count, const std::function<void(const Expr&)>& body) {
  builder_.loop(
      builder_.integer(0), builder_.index(count),
      [&](Value step) { body(builder_.variable_for(step, count)); }, 1);
}

/// Stages a step if there is one. Even a step past the end is a group of copies, to keep count.
void TileEmitter::stage(const Expr& step, const std::function<void()>& meanwhile) {
  const Guard exists{steps_ - 1 - step};
  const Expr known = builder_.variable_for(builder_.index(step), steps_);
  for (const auto& [side, stager] : stagers_) stager->reserve_registers();
  builder_.where(exists, [&] {
    for (const auto& [side, stager] : stagers_) stager->begin(known, tile(rings_[side], known));
  });
  builder_.emit(Opcode::commit_copies);
  meanwhile();
  builder_.where(exists, [&] {
    for (const auto& [side, stager] : stagers_) stager->end(tile(rings_[side], known));
  });
}

void TileEmitter::run_steps() {
  const bool holds_all = is_nonnegative(tiling_.stages - steps_);
  const int ahead = holds_all ? tiling_.stages : tiling_.stages - 1 - tiling_.lag();
  for_steps(ahead, [&](const Expr& step) { stage(step, [] {}); });
  for_steps(steps_, [&](const Expr& step) {
    builder_.emit(Opcode::await_copies, {}, ahead - 1);
    // After this, the step's tiles are whole, and nothing reads the ones that are written next.
    builder_.emit(Opcode::barrier, {}, tiling_.unit == Unit::group ? 1 : 0);
    const auto compute = [&] {
      const Value left = tile(rings_[0], step);
      multiplier_->multiply(left, tile(rings_[1], step));
    };
    if (tiling_.lag() > 0) {
      compute();
      stage(step + ahead, [] {});
    } else {
      stage(step + ahead, compute);
    }
    multiplier_->catch_up();
  });
  multiplier_->finish();
}

std::pair<Expr, Expr> TileEmitter::flatten_stores(plan::Stage& stage) const {
  stage.reduction.reset();
  const Expr row = plan::fresh_variable(count_of(product_.rows));
  const Expr column = plan::fresh_variable(count_of(product_.columns));
  Substitution values = digits_of(product_.rows, row);
  values.merge(digits_of(product_.columns, column));
  substitute(stage, values);
  return {row, column};
}

Ring TileEmitter::hand_on(plan::Stage stage, int depth) {
  const Ring ring =
      take_ring({stage.stores[0].value->type, tiling_.rows, depth}, tiling_.columns / depth);
  auto [row, column] = flatten_stores(stage);
  const Expr columns = extent_of(column);
  const loop::Lanes lanes = split_lanes(stage, column, tiling_.unit == Unit::scalar ? 1 : 2);
  builder_.bind(lanes.variable, builder_.integer(0));
  multiplier_->visit_sums([&](const Expr& at_row, const Expr& at_column, Value sums) {
    builder_.bind(row, builder_.index(minimum(row_ + at_row, extent_of(row) - 1)));
    builder_.bind(column, builder_.index(minimum(at_column / lanes.count, extent_of(column) - 1)));
    Value value =
        builder_.broadcast(builder_.evaluate({stage.stores[0].value}, lanes, sums)[0], lanes.count);
    if (!is_nonnegative(columns - 1 - at_column)) {
      value = builder_.select(builder_.holds({columns - 1 - at_column}), value,
                              builder_.like(value, 0));
    }
    const Value target = tile(ring, at_column / depth);
    builder_.store(
        builder_.offset(target, ring.layout.position(builder_, at_row, at_column % depth)), value);
  });
  return ring;
}

void TileEmitter::run_stores(plan::Stage stage) {
  // Passing through shared memory lets the stores be one short loop of wide accesses.
  const int pitch = tiling_.columns + kSumPadding;
  const Value sums =
      builder_.take_shared(product_.sum_type, int64_t{tiling_.rows} * pitch, kVectorBytes);
  multiplier_->visit_sums([&](const Expr& at_row, const Expr& at_column, Value values) {
    builder_.store(builder_.offset(sums, builder_.index(at_row * pitch + at_column)), values);
  });
  builder_.barrier();

  auto [row, column] = flatten_stores(stage);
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
          builder_.run_stores(stage.stores, lanes, reduced);
        });
      },
      kStoresInFlight);
}

}  // namespace sessile::gpu
