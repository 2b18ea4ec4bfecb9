#include "loop/long_sums.h"

#include <algorithm>
#include <limits>

namespace sessile::loop {

bool is_long_sum(const plan::Reduction& reduction, int64_t most_terms) {
  return reduction.operation == Operation::add && is_float(reduction.term->type) &&
         element_count(extents_of(reduction.variables)).interval().upper > most_terms;
}

Compensated add_compensated(Builder& builder, Compensated total, Value term) {
  const Value corrected = builder.add(term, total.residual);
  const Value sum = builder.add(total.sum, corrected);
  const Value residual = builder.subtract(corrected, builder.subtract(sum, total.sum));
  // An infinite sum has no residual, and would turn into NaN with one.
  const Value is_finite = builder.less(builder.apply(Operation::absolute, {residual}),
                                       builder.like(sum, std::numeric_limits<double>::infinity()));
  return {sum, builder.select(is_finite, residual, builder.like(sum, 0))};
}

Total::Total(Builder& builder, ElementType type, int lanes) : builder_(builder) {
  const Value zero = builder.literal(identity_of(Operation::add, type), lanes);
  variables_ = {builder.variable(zero), builder.variable(zero)};
}

void Total::add(Value term) {
  const Compensated next =
      add_compensated(builder_, {sum(), builder_.read(variables_.residual)}, term);
  builder_.write(variables_.sum, next.sum);
  builder_.write(variables_.residual, next.residual);
}

Value Total::plus(Value term) const {
  return builder_.add(sum(), builder_.add(term, builder_.read(variables_.residual)));
}

Blocks::Blocks(KernelBuilder& builder, int64_t most, std::function<void()> pause)
    : builder_(builder),
      most_(most),
      pause_(std::move(pause)),
      steps_(builder.variable(builder.integer(0))) {}

void Blocks::count(Value steps) {
  const Value after = builder_.add(builder_.read(steps_), steps);
  builder_.write(steps_, after);
  builder_.branch(builder_.less(builder_.integer(most_), after), [&] {
    pause_();
    builder_.write(steps_, steps);
  });
}

void Blocks::loop(const Expr& trips, int64_t weight, const std::function<void(Value)>& body) {
  const int64_t size = std::max<int64_t>(most_ / weight, 1);
  builder_.loop(builder_.integer(0), builder_.index(ceiling_divide(trips, size)), [&](Value block) {
    const Value begin = builder_.multiply(block, builder_.integer(size));
    Value length = builder_.integer(size);
    if (trips % size != 0) {
      length = builder_.apply(Operation::minimum,
                              {length, builder_.subtract(builder_.index(trips), begin)});
    }
    count(builder_.multiply(length, builder_.integer(weight)));
    builder_.loop(begin, builder_.add(begin, length), body);
  });
}

void Blocks::loops(std::span<const Expr> variables, int64_t weight,
                   const std::function<void()>& body) {
  size_t split = variables.size();
  for (; split > 0; --split) {
    const int64_t extent = std::max<int64_t>(extent_of(variables[split - 1]).interval().upper, 1);
    if (extent > most_ / weight) break;
    weight *= extent;
  }
  if (split == 0) {
    count(builder_.integer(weight));
    builder_.loops(variables, body);
    return;
  }
  builder_.loops(variables.first(split - 1), [&] {
    loop(extent_of(variables[split - 1]), weight, [&](Value value) {
      builder_.bind(variables[split - 1], value);
      builder_.loops(variables.subspan(split), body);
    });
  });
}

}  // namespace sessile::loop
