#include "backend/gpu/tiles.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "backend/gpu/accesses.h"
#include "backend/gpu/multiplier.h"

namespace sessile::gpu {
namespace {

using loop::Opcode;

/// Blocks that run together cover about this many tiles of rows, so that both operands stay cached.
constexpr int64_t kBandTiles = 16;
constexpr int kStoresInFlight = 4;

/// One tile, whose batch variables are bound.
class TileEmitter {
 public:
  TileEmitter(BlockBuilder& builder, const Product& product, const Tiling& tiling, const Expr& row,
              const Expr& column)
      : builder_(builder),
        product_(product),
        tiling_(tiling),
        row_(row),
        column_(column),
        stagers_{
            Stager(builder, product.left, product.rows, product.depths, row, tiling.rows, tiling),
            Stager(builder, product.right, product.columns, product.depths, column, tiling.columns,
                   tiling)},
        steps_(ceiling_divide(count_of(product.depths), tiling.depth)) {}

  void run(const plan::Stage& stage) {
    const int64_t top = builder_.shared_top();
    for (int side = 0; side < 2; ++side) {
      const TileLayout& layout = stagers_[side].layout();
      const int alignment =
          tiling_.unit == Unit::scalar ? kVectorBytes : TileLayout::kSwizzleAlignment;
      rings_[side] =
          builder_.take_shared(layout.type, layout.elements() * tiling_.stages, alignment);
    }
    const auto multiplier =
        make_multiplier(builder_, tiling_, stagers_[0].layout(), stagers_[1].layout());
    multiply(*multiplier);
    builder_.barrier();
    builder_.release(top);

    const int pitch = tiling_.columns + kSumPadding;
    const Value sums =
        builder_.take_shared(product_.sum_type, int64_t{tiling_.rows} * pitch, kVectorBytes);
    multiplier->store(sums, pitch);
    builder_.barrier();
    run_stores(stage, sums, pitch);
    builder_.release(top);
  }

 private:
  Value tile(int side, const Expr& step) {
    return builder_.offset(
        rings_[side], builder_.index(step % tiling_.stages * stagers_[side].layout().elements()));
  }

  void for_steps(const Expr& count, const std::function<void(const Expr&)>& body) {
    builder_.loop(
        builder_.integer(0), builder_.index(count),
        [&](Value step) { body(builder_.variable_for(step, count)); }, 1);
  }

  /// Stages a step if there is one. Even a step past the end is a group of copies, to keep count.
  void stage(const Expr& step, const std::function<void()>& meanwhile) {
    const Guard exists{steps_ - 1 - step};
    const Expr known = builder_.variable_for(builder_.index(step), steps_);
    for (Stager& stager : stagers_) stager.reserve_registers();
    builder_.where(exists, [&] {
      for (int side = 0; side < 2; ++side) stagers_[side].begin(known, tile(side, known));
    });
    builder_.emit(Opcode::commit_copies);
    meanwhile();
    builder_.where(exists, [&] {
      for (int side = 0; side < 2; ++side) stagers_[side].end(tile(side, known));
    });
  }

  void multiply(Multiplier& multiplier) {
    const bool holds_all = is_nonnegative(tiling_.stages - steps_);
    const int ahead = holds_all ? tiling_.stages : tiling_.stages - 1 - tiling_.lag();
    for_steps(ahead, [&](const Expr& step) { stage(step, [] {}); });
    for_steps(steps_, [&](const Expr& step) {
      builder_.emit(Opcode::await_copies, {}, ahead - 1);
      // After this, the step's tiles are whole, and nothing reads the ones that are written next.
      builder_.emit(Opcode::barrier, {}, tiling_.unit == Unit::group ? 1 : 0);
      const auto compute = [&] {
        const Value left = tile(0, step);
        multiplier.multiply(left, tile(1, step));
      };
      if (tiling_.lag() > 0) {
        compute();
        stage(step + ahead, [] {});
      } else {
        stage(step + ahead, compute);
      }
      multiplier.catch_up();
    });
    multiplier.finish();
  }

  void run_stores(plan::Stage stage, Value sums, int pitch) {
    stage.reduction.reset();
    const Expr rows = count_of(product_.rows);
    const Expr columns = count_of(product_.columns);
    const Expr row = plan::fresh_variable(rows);
    Expr column = plan::fresh_variable(columns);
    Substitution values = digits_of(product_.rows, row);
    values.merge(digits_of(product_.columns, column));
    substitute(stage, values);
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

  BlockBuilder& builder_;
  const Product& product_;
  Tiling tiling_;
  Expr row_;
  Expr column_;
  std::array<Stager, 2> stagers_;
  std::array<Value, 2> rings_{};
  Expr steps_;
};

}  // namespace

loop::Launch lower_product(const plan::Stage& stage, const Product& product, const Tiling& tiling,
                           const plan::Plan& plan) {
  const Expr down = ceiling_divide(count_of(product.rows), tiling.rows);
  const Expr across = ceiling_divide(count_of(product.columns), tiling.columns);
  const int64_t band = std::gcd(down.constant().value_or(1), kBandTiles);
  const std::vector<Expr> digits{plan::fresh_variable(down / band), plan::fresh_variable(across),
                                 plan::fresh_variable(band)};
  std::vector<Expr> variables = product.batches;
  variables.insert(variables.end(), digits.begin(), digits.end());

  BlockBuilder builder(plan, tiling.threads(), count_of(variables));
  builder.bind_digits(plan::without_constants(variables), builder.index(builder.block()));
  TileEmitter(builder, product, tiling, (digits[0] * band + digits[2]) * tiling.rows,
              digits[1] * tiling.columns)
      .run(stage);
  return std::move(builder).finish();
}

}  // namespace sessile::gpu
