#include "backend/gpu/emit/online_softmax.h"

#include <algorithm>
#include <cmath>

#include "backend/gpu/schedule/accesses.h"
#include "loop/long_sums.h"
#include "plan/ir/arithmetic.h"

namespace sessile::gpu {
namespace {

using enum plan::Attention::Role;

constexpr ElementType kType = ElementType::float32;

}  // namespace

Expr end_at(BlockBuilder& builder, const FusedAttention& attention, const Expr& end,
            const Expr& first_row) {
  if (!end.has_variables()) return end;
  const std::vector<Expr>& rows = attention.scoring.rows;
  builder.bind_digits(rows, builder.index(minimum(first_row, count_of(rows) - 1)));
  return builder.variable_for(builder.index(end), count_of(attention.scoring.columns) + 1);
}

OnlineSoftmax::OnlineSoftmax(BlockBuilder& builder, const FusedAttention& attention,
                             Multiplier& totals, Expr first_row)
    : builder_(builder),
      attention_(attention),
      scoring_(attention.scoring),
      totals_(totals),
      first_row_(std::move(first_row)),
      plain_end_(end_at(builder, attention, attention.plain_end, first_row_)) {
  for (const Run& run : totals_.sums()) {
    if (number_of_row(run) < rows_.size()) continue;
    rows_.push_back({run.row, builder_.variable(number(-HUGE_VAL)), builder_.variable(number(0))});
  }
  // Tensor Cores round each weight by more than the sums drift, and have no registers to spare.
  if (attention.mixing_tiles.unit != Unit::scalar ||
      count_of(scoring_.columns).interval().upper <= kDeepestProduct)
    return;
  Settled& settled = settled_.emplace();
  for (size_t row = 0; row < rows_.size(); ++row) {
    settled.maxima.push_back(builder_.variable(number(-HUGE_VAL)));
    settled.sums.push_back(builder_.variable(number(0)));
  }
  for (const Run& run : totals_.sums())
    settled.totals.push_back(builder_.variable(builder_.like(run.values, 0)));
}

Value OnlineSoftmax::number(double value) {
  return builder_.literal(Literal::from_double(kType, value));
}

Value OnlineSoftmax::base_of(Value maximum) {
  return builder_.evaluate({plan::safe_base(plan::make_reduced(kType))}, {}, maximum)[0];
}

size_t OnlineSoftmax::number_of_row(const Run& run) const {
  return std::ranges::find(rows_, run.row, &Row::place) - rows_.begin();
}

/// Past the end, the variables repeat their last values.
void OnlineSoftmax::bind(const std::vector<Expr>& variables, const Expr& position) {
  builder_.bind_digits(variables, builder_.index(minimum(position, count_of(variables) - 1)));
}

/// Applies scales and masks to the products. Unless the step is plain, it may pass the last key.
void OnlineSoftmax::score(Multiplier& products, const Expr& first_key, bool is_plain) {
  std::vector<Run> runs = products.sums();
  const Expr keys = count_of(scoring_.columns);
  const int width = builder_.type_of(runs[0].values).lanes;
  const int count = is_plain || exact_quotient(keys, width) ? width : 1;
  const loop::Lanes lanes{plan::fresh_variable(count), count};
  const Expr group = plan::fresh_variable(keys / count);
  const plan::Scalar score =
      substitute(is_plain ? attention_.plain_score : attention_.score,
                 digits_of(scoring_.columns, group * count + lanes.variable));
  builder_.bind(lanes.variable, builder_.integer(0));
  for (Run& run : runs) {
    bind(scoring_.rows, first_row_ + run.row);
    std::vector<Value> scores;
    for (int within = 0; within < width; within += count) {
      const Expr key = first_key + run.column + within;
      builder_.bind(
          group, builder_.index(is_plain ? key / count : minimum(key / count, keys / count - 1)));
      const Value value = builder_.evaluate(
          {score}, lanes, count == width ? run.values : builder_.lane(run.values, within))[0];
      const auto exists = simplify(is_plain ? Guard{} : Guard{keys - 1 - key});
      const Value masked = builder_.select(
          exists ? builder_.holds(*exists) : builder_.literal({ElementType::boolean, 0}),
          builder_.cast(value, kType), number(-HUGE_VAL));
      scores.push_back(builder_.broadcast(masked, count));
    }
    run.values = scores.size() == 1 ? scores[0] : builder_.shuffle(scores[0], scores[1], {0, 1});
  }
  products.replace_sums(runs);
}

std::vector<Run> OnlineSoftmax::weigh(Multiplier& products, const Expr& first_key) {
  const auto is_plain = simplify({plain_end_ - first_key - attention_.scoring_tiles.columns});
  builder_.branch(
      is_plain ? builder_.holds(*is_plain) : builder_.literal({ElementType::boolean, 0}),
      [&] { score(products, first_key, true); }, [&] { score(products, first_key, false); });
  return exponentials(products.sums());
}

/// For each row, combines its value with the lanes of its runs.
void OnlineSoftmax::fold(Operation operation, const std::vector<Run>& runs,
                         std::vector<Value>& values) {
  for (const Run& run : runs) {
    Value& value = values[number_of_row(run)];
    for (int within = 0; within < builder_.type_of(run.values).lanes; ++within)
      value = builder_.apply(operation, {value, builder_.lane(run.values, within)});
  }
}

Value OnlineSoftmax::exponential(Value left, Value right) {
  Value result = builder_.subtract(left, right);
  const auto raise = [&] { result = builder_.apply(Operation::exponential, {result}); };
  // Tensor Cores round away more than the approximation does.
  attention_.mixing_tiles.unit == Unit::scalar ? raise() : builder_.approximately(raise);
  return result;
}

std::vector<Value> OnlineSoftmax::read(Value Row::* member) {
  std::vector<Value> values;
  for (const Row& row : rows_) values.push_back(builder_.read(row.*member));
  return values;
}

/// Raises the maxima, and rescales all that has been added up so far.
std::vector<Run> OnlineSoftmax::exponentials(std::vector<Run> runs) {
  const std::vector<Value> before = read(&Row::maximum);
  std::vector<Value> maxima = before;
  fold(Operation::maximum, runs, maxima);
  maxima = builder_.combine_for_all(Operation::maximum, maxima, totals_.row_threads());
  std::vector<Value> sums = read(&Row::sum);
  std::vector<Value> bases;
  std::vector<Value> scales;
  for (size_t row = 0; row < rows_.size(); ++row) {
    builder_.write(rows_[row].maximum, maxima[row]);
    bases.push_back(base_of(maxima[row]));
    scales.push_back(exponential(before[row], bases[row]));
    sums[row] = builder_.multiply(sums[row], scales[row]);
  }
  for (Run& run : runs) run.values = exponential(run.values, bases[number_of_row(run)]);
  fold(Operation::add, runs, sums);
  for (size_t row = 0; row < rows_.size(); ++row) builder_.write(rows_[row].sum, sums[row]);
  std::vector<Run> totals = totals_.sums();
  for (Run& run : totals) run.values = builder_.multiply(run.values, scales[number_of_row(run)]);
  totals_.replace_sums(totals);
  return runs;
}

void OnlineSoftmax::with_settled(const std::function<Value(Value, Value, Value)>& combine) {
  if (!settled_) return;
  std::vector<Value> scales;
  for (size_t row = 0; row < rows_.size(); ++row) {
    const Value maximum = builder_.read(rows_[row].maximum);
    scales.push_back(exponential(builder_.read(settled_->maxima[row]), base_of(maximum)));
    builder_.write(settled_->maxima[row], maximum);
    builder_.write(rows_[row].sum,
                   combine(builder_.read(rows_[row].sum), settled_->sums[row], scales[row]));
  }
  std::vector<Run> totals = totals_.sums();
  for (size_t place = 0; Run& run : totals)
    run.values = combine(run.values, settled_->totals[place++], scales[number_of_row(run)]);
  totals_.replace_sums(totals);
}

void OnlineSoftmax::end_step(const Expr& step) {
  if (!settled_) return;
  const int64_t steps = kDepthOfPart / attention_.scoring_tiles.columns;
  builder_.where({step % steps - (steps - 1)}, [&] {
    // What is rounded off the settled sum starts the next block's.
    with_settled([&](Value running, Value settled, Value scale) {
      const loop::Compensated next = loop::add_compensated(
          builder_, {builder_.multiply(builder_.read(settled), scale), builder_.like(running, 0)},
          running);
      builder_.write(settled, next.sum);
      return next.residual;
    });
  });
}

std::vector<Run> OnlineSoftmax::finish() {
  with_settled([&](Value running, Value settled, Value scale) {
    return builder_.add(builder_.multiply(builder_.read(settled), scale), running);
  });
  const std::vector<Value> maxima = read(&Row::maximum);
  const std::vector<Value> sums =
      builder_.combine_for_all(Operation::add, read(&Row::sum), totals_.row_threads());
  const plan::Scalar maximum = plan::make_load(kType, -1, {0});
  const plan::Scalar sum = plan::make_load(kType, -1, {1});
  const auto in_row = [&](size_t row, const plan::Scalar& scalar, Value reduced) {
    bind(scoring_.rows, first_row_ + rows_[row].place);
    return builder_.evaluate({scalar}, {}, reduced,
                             {{maximum.get(), maxima[row]}, {sum.get(), sums[row]}})[0];
  };
  for (size_t row = 0; row < rows_.size(); ++row) {
    const Guard is_first{count_of(scoring_.rows) - 1 - first_row_ - rows_[row].place,
                         -(builder_.thread() % totals_.row_threads())};
    builder_.where(is_first, [&] {
      for (const auto& [role, result] :
           {std::pair(kMaximum, maximum), std::pair(kSum, attention_.stated_sum(maximum, sum))}) {
        const std::vector<plan::Store>& stores = attention_.stages[role].stores;
        builder_.run_stores({stores.begin() + 1, stores.end()}, {}, in_row(row, result, kNoValue));
      }
    });
  }
  const plan::Scalar result = attention_.stated_totals(maximum, sum, plan::make_reduced(kType));
  std::vector<Run> totals = totals_.sums();
  for (Run& run : totals) run.values = in_row(number_of_row(run), result, run.values);
  return totals;
}

}  // namespace sessile::gpu
