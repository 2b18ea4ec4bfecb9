#pragma once

#include "backend/gpu/emit/multiplier.h"
#include "backend/gpu/schedule/attention.h"

namespace sessile::gpu {

/// The running maxima and sums of the rows that a multiplier of attention's results holds.
class OnlineSoftmax {
 public:
  OnlineSoftmax(BlockBuilder& builder, const FusedAttention& attention, Multiplier& totals,
                Expr first_row);

  /// Takes the products of one step's keys, rescales the totals, and gives the weights.
  std::vector<Run> weigh(Multiplier& products, const Expr& first_key);
  /// Keeps the error of long sums from growing. It follows each step's second product.
  void end_step(const Expr& step);
  /// Runs the other stores of the maximum and the sum, and gives the contraction's results.
  std::vector<Run> finish();

 private:
  /// The running maximum of one of this thread's rows, and its own part of the running sum.
  struct Row {
    Expr place;
    Value maximum;
    Value sum;
  };

  /// Variables for what earlier blocks of steps added up, and for the maxima that it is scaled by.
  struct Settled {
    std::vector<Value> maxima;
    std::vector<Value> sums;
    std::vector<Value> totals;
  };

  Value number(double value);
  Value base_of(Value maximum);
  size_t number_of_row(const Run& run) const;
  void bind(const std::vector<Expr>& variables, const Expr& position);
  void score(Multiplier& products, const Expr& first_key, bool is_plain);
  void fold(Operation operation, const std::vector<Run>& runs, std::vector<Value>& values);
  Value exponential(Value left, Value right);
  std::vector<Value> read(Value Row::* member);
  std::vector<Run> exponentials(std::vector<Run> runs);
  /// Replaces each running sum by a function of it, its settled variable and that one's scale.
  void with_settled(const std::function<Value(Value, Value, Value)>& combine);

  BlockBuilder& builder_;
  const FusedAttention& attention_;
  const Product& scoring_;
  Multiplier& totals_;
  Expr first_row_;
  Expr plain_end_;
  std::vector<Row> rows_;
  std::optional<Settled> settled_;
};

/// One of the attention's ends for the tile that starts at a row. The batches must be bound.
Expr end_at(BlockBuilder& builder, const FusedAttention& attention, const Expr& end,
            const Expr& first_row);

}  // namespace sessile::gpu
