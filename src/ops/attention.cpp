#include "ops/attention.h"

#include <cmath>
#include <limits>

#include "base/error.h"
#include "ops/contraction.h"
#include "ops/control_flow.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/random.h"
#include "ops/reduction.h"

namespace sessile::ops {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

Value transposed(const Value& matrices) { return move_axis(matrices, -1, -2); }

/// Where positions alone decide, the mask is a guard, which takes no memory and bounds loops.
Value in_window(Value scores, const KeyWindow& window, double outside) {
  Builder& builder = scores.builder();
  const Shape shape = scores.shape();
  const Coordinates axes = axis_variables(shape);
  const Expr distance = axes[2] + window.offset - axes[3];
  Guard guard;
  for (const auto& [reach, sign] : {std::pair(window.ahead, 1), std::pair(window.behind, -1)}) {
    if (!reach) continue;
    const int64_t limit = std::min(*reach, kLargestTensorElements);
    if (!window.offsets) {
      guard.push_back(distance * sign + limit);
      continue;
    }
    const Value keys = positions_along(builder, shape[3]);
    const Value queries = positions_along(builder, shape[2], 0, 2) +
                          along_axis(window.offsets, 0, 4) +
                          index_scalar(builder, window.offset + sign * limit);
    const Value is_seen = sign > 0 ? less_or_equal(keys, queries) : less_or_equal(queries, keys);
    scores = select(broadcast_to(is_seen, shape), scores, outside);
  }
  if (guard.empty()) return scores;
  const Value is_seen =
      guarded_view(boolean_scalar(builder, true), shape, guard, {}, boolean_scalar(builder, false));
  return select(is_seen, scores, outside);
}

/// All up to the weights.
Attention score(const Value& queries, const Value& keys, const AttentionOptions& options) {
  for (const Value& operand : {queries, keys}) {
    if (operand.rank() != 4) fail("expected a tensor of rank 4, found {}", describe(operand));
  }
  const Value product = matrix_product(queries, transposed(share_heads(keys, queries.size(1))));
  Attention steps;
  steps.scale = options.scale
                    ? cast(options.scale, product.element())
                    : 1.0 / square_root(cast(index_scalar(queries.builder(), queries.size(3)),
                                             product.element()));
  steps.scaled = product * steps.scale;
  steps.capped =
      options.cap > 0 ? hyperbolic_tangent(steps.scaled / options.cap) * options.cap : steps.scaled;
  Value scores = steps.capped;
  for (const Value& mask : options.masks) {
    scores = mask.element() == ElementType::boolean
                 ? select(broadcast_to(mask, scores.shape()), scores, kHidden)
                 : scores + broadcast_to(cast(mask, scores.element()), scores.shape());
  }
  steps.masked = in_window(scores, options.window, kHidden);
  return steps;
}

Value dropped(const Value& weights, const AttentionOptions& options) {
  if (!options.keeps) return weights;
  Value keeps = options.keeps;
  if (keeps.element() != ElementType::boolean) {
    const Value bits = derive_key(positions_along(keeps.builder(), weights.size(3)),
                                  cast(keeps, ElementType::uint64));
    keeps = ~less(bits, scalar_like(bits, std::ldexp(options.dropout, 64)));
  }
  return weights * cast(keeps, weights.element()) * (1 / (1 - options.dropout));
}

Value is_shown_by(const Value& mask) {
  return mask.element() == ElementType::boolean ? mask : ~equal(mask, kHidden);
}

/// One past the last key that the mask shows to any query.
Expr keys_shown(const Value& mask) {
  const Value any =
      reduce(Operation::maximum, is_shown_by(mask), axis_range(0, mask.rank() - 1), false);
  const Value ends = select(any, positions_along(mask.builder(), mask.size(-1)) + 1.0, 0.0);
  return sizes_of(maximum(reduce(Operation::maximum, ends, {0}, true), 0.0))[0];
}

void expect_gradient(const AttentionOptions& options) {
  ensure(options.cap <= 0 && !options.sinks && !options.window.offsets,
         "attention has no gradient for these options");
}

Value gradient_of_weights(const Value& values, const AttentionOptions& options,
                          const Value& cotangent) {
  return dropped(matrix_product(cotangent, transposed(share_heads(values, cotangent.size(1)))),
                 options);
}

/// The gradient by keys or values. The heads of a group are further terms of the sum.
Value sum_over_queries(const Value& pairs, const Value& of_queries, const Expr& groups) {
  const Expr& heads = pairs.size(1);
  const auto grouped = [&](const Value& all) {
    return reshape(
        all, {all.size(0), groups, heads == groups ? 1 : heads / groups, all.size(2), all.size(3)});
  };
  return einsum("bghqk,bghqd->bgkd", {grouped(pairs), grouped(of_queries)});
}

std::array<Value, 3> whole_gradients(const Value& queries, const Value& keys, const Value& values,
                                     const AttentionOptions& options, const Value& cotangent) {
  const Attention steps = score(queries, keys, options);
  const Value weights = softmax_steps(steps.masked, {3}, options.zeroes_hidden_rows).weights;
  const Value of_weights = gradient_of_weights(values, options, cotangent);
  const Value of_products =
      weights * (of_weights - sum(weights * of_weights, {3}, true)) * steps.scale;
  // Dropped weights come last, or they would be stored beside the products' gradient.
  return {matrix_product(of_products, share_heads(keys, queries.size(1))),
          sum_over_queries(of_products, queries, keys.size(1)),
          sum_over_queries(dropped(weights, options), cotangent, values.size(1))};
}

}  // namespace

Attention attention(const Value& queries, const Value& keys, const Value& values,
                    const AttentionOptions& options) {
  Attention steps = score(queries, keys, options);
  Value scores = steps.masked;
  Value mixed = share_heads(values, queries.size(1));
  if (options.sinks) {
    const Value sinks = cast(options.sinks, scores.element());
    scores = concatenate({scores, broadcast_to(sinks.rank() == 0 ? sinks : along_axis(sinks, 1, 4),
                                               join(part(scores.shape(), 0, 3), {1}))},
                         3);
    mixed = pad(mixed, Shape(4), {0, 0, 1, 0});
  }
  if (options.is_softmax_in_float64) scores = cast(scores, ElementType::float64);
  const Softmax softmax = softmax_steps(scores, {3}, options.zeroes_hidden_rows);
  steps.weights = softmax.weights;
  steps.bases = softmax.bases;
  steps.factors = softmax.factors;
  steps.result = matrix_product(cast(dropped(steps.weights, options), values.element()), mixed);
  return steps;
}

std::array<Value, 3> attention_gradients(const Value& queries, const Value& keys,
                                         const Value& values, const AttentionOptions& options,
                                         const Value& cotangent) {
  constexpr int64_t kBlock = 128;
  expect_gradient(options);
  std::vector operands = {widen(queries), widen(keys), widen(values), widen(cotangent)};
  const Expr& length = queries.size(2);
  if (is_nonnegative(2 * kBlock - length))
    return whole_gradients(operands[0], operands[1], operands[2], options, operands[3]);

  std::vector<Value> zeros;
  for (const Value& operand : std::span(operands).first(3))
    zeros.push_back(broadcast_to(scalar_like(operand, 0), operand.shape()));
  operands.insert(operands.end(), options.masks.begin(), options.masks.end());
  for (const Value& optional : {options.scale, options.keeps}) {
    if (optional) operands.push_back(optional);
  }
  const auto trip = [&](Builder& builder, const std::vector<Value>& arguments) {
    const Expr number = builder.new_symbol("block", {0, kLargestTensorElements / kBlock});
    builder.graph().extent(number, arguments[0].node());
    const Expr first = number * kBlock;
    const Expr count = length % kBlock == 0 ? kBlock : maximum(minimum(kBlock, length - first), 0);
    AttentionOptions own = options;
    own.window.offset = options.window.offset + first;
    Expr seen = keys.size(2);
    if (options.window.ahead)
      seen = maximum(minimum(seen, own.window.offset + kBlock + *options.window.ahead), 0);
    const auto rows = [&](const Value& all) { return slice(all, 2, first, count); };
    const auto of_scores = [&](const Value& all) {
      return slice(
          rows(broadcast_to(all, {queries.size(0), queries.size(1), length, keys.size(2)})), 3, 0,
          seen);
    };
    auto next = arguments.begin() + 8;
    for (const Value& mask : std::span(next, own.masks.size())) {
      if (mask.rank() >= 2 && mask.size(-2) == length && mask.size(-1) == keys.size(2))
        seen = minimum(seen, keys_shown(slice(mask, mask.rank() - 2, first, count)));
    }
    for (Value& mask : own.masks) mask = of_scores(*next++);
    if (own.scale) own.scale = *next++;
    if (own.keeps)
      own.keeps = own.keeps.element() == ElementType::boolean ? of_scores(*next) : rows(*next);
    const std::array parts =
        whole_gradients(rows(arguments[4]), slice(arguments[5], 2, 0, seen),
                        slice(arguments[6], 2, 0, seen), own, rows(arguments[7]));
    std::vector results = {boolean_scalar(builder, true)};
    for (const Value& part : parts) {
      const size_t position = results.size();
      const Coordinates at = axis_variables(part.shape());
      results.push_back(scatter_window(
          arguments[position], part,
          {{at[0]}, {at[1]}, {at[2] + (position == 1 ? first : 0)}, {at[3]}}, Operation::add));
    }
    return results;
  };
  const std::vector sums = repeat(index_scalar(queries.builder(), ceiling_divide(length, kBlock)),
                                  {}, zeros, operands, trip);
  return {sums[0], sums[1], sums[2]};
}

std::array<Value, 3> attention_gradients_from(const Attention& saved, const Value& queries,
                                              const Value& keys, const Value& values,
                                              const AttentionOptions& options,
                                              const Value& cotangent) {
  expect_gradient(options);
  const Attention steps = score(queries, keys, options);
  // A huge score may round to far above what it was in the forward pass.
  const Value weights = exponential(minimum(steps.masked - saved.bases, 0.0)) * saved.factors;
  // This is the weighted mean of a row of the weights' gradient.
  const Value means = sum(widen(cotangent) * widen(saved.result), {3}, true);
  const Value of_products =
      weights * (gradient_of_weights(values, options, cotangent) - means) * steps.scale;
  // Zeros that need no product to be known are what lets a GPU skip blocks.
  const auto as_operand = [&](Value all) {
    for (const Value& mask : options.masks)
      all = select(broadcast_to(is_shown_by(mask), all.shape()), all, 0.0);
    return cast(in_window(all, options.window, 0), queries.element());
  };
  const Value kept = as_operand(dropped(weights, options));
  const Value slopes = as_operand(of_products);
  return {matrix_product(slopes, share_heads(keys, queries.size(1))),
          sum_over_queries(slopes, queries, keys.size(1)),
          sum_over_queries(kept, cotangent, values.size(1))};
}

}  // namespace sessile::ops
