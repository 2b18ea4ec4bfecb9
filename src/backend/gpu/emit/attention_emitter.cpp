#include <algorithm>
#include <cmath>
#include <numbers>

#include "backend/gpu/emit/tile_emitter.h"
#include "backend/gpu/schedule/accesses.h"
#include "backend/gpu/schedule/attention.h"
#include "plan/ir/arithmetic.h"

namespace sessile::gpu {
namespace {

using enum plan::Attention::Role;

constexpr ElementType kType = ElementType::float32;

class AttentionEmitter {
 public:
  AttentionEmitter(BlockBuilder& builder, const FusedAttention& attention, Expr first_row)
      : builder_(builder),
        attention_(attention),
        scoring_(attention.scoring),
        mixing_(attention.mixing),
        first_row_(std::move(first_row)) {}

  void run() {
    const Tiling& first = attention_.scoring_tiles;
    const Tiling& second = attention_.mixing_tiles;
    const int length = first.columns;
    const Ring queries = stage_once(
        builder_, {builder_, scoring_.left, scoring_.rows, scoring_.depths, first.rows, first},
        {first_row_, 0});
    Pipeline pipeline(builder_, ceiling_divide(count_of(scoring_.columns), length), first);
    const Ring keys =
        pipeline.feed({builder_, scoring_.right, scoring_.columns, scoring_.depths, length, first},
                      [&](const Expr& step) { return Corner{step * length, 0}; });
    const Ring values = pipeline.feed(
        {builder_, mixing_.right, mixing_.columns, mixing_.depths, second.columns, second},
        [&](const Expr& step) { return Corner{0, step * length}; });
    const TileLayout weights{mixing_.left->type, first.rows, length, queries.layout.follows_depth};
    totals_ = make_row_multiplier(builder_, second, weights, values.layout);
    start_rows();
    pipeline.run(
        [&](const Expr& step) {
          const auto scores = make_row_multiplier(builder_, first, queries.layout, keys.layout);
          scores->multiply(queries.start, keys.tile(builder_, step));
          const std::vector<Run> runs = exponentials(scored(scores->sums(), step * length));
          totals_->multiply_held(runs, values.tile(builder_, step));
        },
        [] {}, true);
    builder_.barrier();
    builder_.release(0);
    TileEmitter(builder_, mixing_, second, first_row_, 0)
        .run_stores(attention_.stages[kContraction], finish());
  }

 private:
  /// The running maximum of one of this thread's rows, and its own part of the running sum.
  struct Row {
    Expr place;
    Value maximum;
    Value sum;
  };

  Value number(double value) { return builder_.literal(Literal::from_double(kType, value)); }

  void start_rows() {
    for (const Run& run : totals_->sums()) {
      if (number_of_row(run) < rows_.size()) continue;
      rows_.push_back(
          {run.row, builder_.variable(number(-HUGE_VAL)), builder_.variable(number(0))});
    }
  }

  size_t number_of_row(const Run& run) const {
    return std::ranges::find(rows_, run.row, &Row::place) - rows_.begin();
  }

  /// Past the end, the variables repeat their last values.
  void bind(const std::vector<Expr>& variables, const Expr& position) {
    builder_.bind_digits(variables, builder_.index(minimum(position, count_of(variables) - 1)));
  }

  Value lane(Value values, int number) {
    return builder_.type_of(values).lanes == 1 ? values
                                               : builder_.shuffle(values, values, {number});
  }

  /// Applies scales and masks to the products. Keys past the end are masked too.
  std::vector<Run> scored(std::vector<Run> runs, const Expr& first_key) {
    for (Run& run : runs) {
      bind(scoring_.rows, first_row_ + run.row);
      std::vector<Value> scores;
      for (int within = 0; within < builder_.type_of(run.values).lanes; ++within) {
        const Expr key = first_key + run.column + within;
        bind(scoring_.columns, key);
        const plan::Scalar& stored = attention_.stages[kScores].stores[0].value;
        const Value score = builder_.evaluate({stored}, {}, lane(run.values, within))[0];
        const auto exists = simplify({count_of(scoring_.columns) - 1 - key});
        scores.push_back(exists ? builder_.select(builder_.holds(*exists),
                                                  builder_.cast(score, kType), number(-HUGE_VAL))
                                : number(-HUGE_VAL));
      }
      run.values = scores.size() == 1 ? scores[0] : builder_.shuffle(scores[0], scores[1], {0, 1});
    }
    return runs;
  }

  /// For each row, combines its value with the lanes of its runs.
  void fold(Operation operation, const std::vector<Run>& runs, std::vector<Value>& values) {
    for (const Run& run : runs) {
      Value& value = values[number_of_row(run)];
      for (int within = 0; within < builder_.type_of(run.values).lanes; ++within)
        value = builder_.apply(operation, {value, lane(run.values, within)});
    }
  }

  Value exponential(Value left, Value right) {
    const Value difference = builder_.subtract(left, right);
    if (attention_.mixing_tiles.unit == Unit::scalar)
      return builder_.apply(Operation::exponential, {difference});
    // A power of two is one instruction, and Tensor Cores round away more than this product does.
    return builder_.apply(Operation::power,
                          {number(2), builder_.multiply(difference, number(std::numbers::log2e))});
  }

  std::vector<Value> read(Value Row::* member) {
    std::vector<Value> values;
    for (const Row& row : rows_) values.push_back(builder_.read(row.*member));
    return values;
  }

  /// Raises the maxima, and rescales all that has been added up so far.
  std::vector<Run> exponentials(std::vector<Run> runs) {
    const std::vector<Value> before = read(&Row::maximum);
    std::vector<Value> maxima = before;
    fold(Operation::maximum, runs, maxima);
    maxima = builder_.combine_for_all(Operation::maximum, maxima, totals_->row_threads());
    std::vector<Value> sums = read(&Row::sum);
    std::vector<Value> bases;
    std::vector<Value> scales;
    for (size_t row = 0; row < rows_.size(); ++row) {
      builder_.write(rows_[row].maximum, maxima[row]);
      bases.push_back(
          builder_.evaluate({plan::safe_base(plan::make_reduced(kType))}, {}, maxima[row])[0]);
      scales.push_back(exponential(before[row], bases[row]));
      sums[row] = builder_.multiply(sums[row], scales[row]);
    }
    for (Run& run : runs) run.values = exponential(run.values, bases[number_of_row(run)]);
    fold(Operation::add, runs, sums);
    for (size_t row = 0; row < rows_.size(); ++row) builder_.write(rows_[row].sum, sums[row]);
    std::vector<Run> totals = totals_->sums();
    for (Run& run : totals) run.values = builder_.multiply(run.values, scales[number_of_row(run)]);
    totals_->replace_sums(totals);
    return runs;
  }

  /// Runs the other stores of the maximum and the sum, and gives the contraction's results.
  std::vector<Run> finish() {
    const std::vector<Value> maxima = read(&Row::maximum);
    const std::vector<Value> sums =
        builder_.combine_for_all(Operation::add, read(&Row::sum), totals_->row_threads());
    const plan::Scalar maximum = plan::make_load(kType, -1, {0});
    const plan::Scalar sum = plan::make_load(kType, -1, {1});
    const auto in_row = [&](size_t row, const plan::Scalar& scalar, Value reduced) {
      bind(scoring_.rows, first_row_ + rows_[row].place);
      return builder_.evaluate({scalar}, {}, reduced,
                               {{maximum.get(), maxima[row]}, {sum.get(), sums[row]}})[0];
    };
    for (size_t row = 0; row < rows_.size(); ++row) {
      const Guard is_first{count_of(scoring_.rows) - 1 - first_row_ - rows_[row].place,
                           -(builder_.thread() % totals_->row_threads())};
      builder_.where(is_first, [&] {
        for (const auto& [role, result] :
             {std::pair(kMaximum, maximum), std::pair(kSum, attention_.stated_sum(maximum, sum))}) {
          const std::vector<plan::Store>& stores = attention_.stages[role].stores;
          builder_.run_stores({stores.begin() + 1, stores.end()}, {},
                              in_row(row, result, kNoValue));
        }
      });
    }
    const plan::Scalar result = attention_.stated_totals(maximum, sum, plan::make_reduced(kType));
    std::vector<Run> totals = totals_->sums();
    for (Run& run : totals) run.values = in_row(number_of_row(run), result, run.values);
    return totals;
  }

  BlockBuilder& builder_;
  const FusedAttention& attention_;
  const Product& scoring_;
  const Product& mixing_;
  Expr first_row_;
  std::unique_ptr<RowMultiplier> totals_;
  std::vector<Row> rows_;
};

}  // namespace

loop::Launch lower_attention(const FusedAttention& attention, const plan::Plan& plan,
                             const Target& target) {
  const Tiling& tiling = attention.scoring_tiles;
  const Expr tile =
      plan::fresh_variable(ceiling_divide(count_of(attention.scoring.rows), tiling.rows));
  std::vector<Expr> variables = attention.scoring.batches;
  variables.push_back(tile);
  BlockBuilder builder(plan, target, tiling.threads(), count_of(variables));
  builder.bind_digits(plan::without_constants(variables), builder.index(builder.block()));
  AttentionEmitter(builder, attention, tile * tiling.rows).run();
  return std::move(builder).finish();
}

}  // namespace sessile::gpu
