#include "ops/attention.h"

#include <limits>

#include "base/error.h"
#include "ops/contraction.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::ops {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

Value transposed(const Value& matrices) { return move_axis(matrices, -1, -2); }

/// Where positions alone decide, the mask is a guard, which takes no memory and bounds loops.
Value in_window(Value scores, const KeyWindow& window) {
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
    scores = select(broadcast_to(is_seen, shape), scores, kHidden);
  }
  if (guard.empty()) return scores;
  const Value is_seen =
      guarded_view(boolean_scalar(builder, true), shape, guard, {}, boolean_scalar(builder, false));
  return select(is_seen, scores, kHidden);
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
  steps.masked = in_window(scores, options.window);
  return steps;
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
  steps.weights = options.zeroes_hidden_rows ? guarded_softmax(scores, {3}) : softmax(scores, {3});
  steps.result = matrix_product(cast(steps.weights, values.element()), mixed);
  return steps;
}

std::array<Value, 3> attention_gradients(const Value& queries, const Value& keys,
                                         const Value& values, const AttentionOptions& options,
                                         const Value& result, const Value& logarithms,
                                         const Value& cotangent) {
  ensure(options.cap <= 0 && !options.sinks, "attention has no gradient for these options");
  const Attention steps = score(queries, keys, options);
  const Expr& heads = queries.size(1);
  const Value given = widen(cotangent);
  const Value weights = exponential(steps.masked - unsqueeze(logarithms, {3}));
  const Value common = sum(given * widen(result), {3}, true);
  const Value of_scores =
      weights * (matrix_product(given, transposed(widen(share_heads(values, heads)))) - common) *
      steps.scale;
  const auto over_groups = [&](const Value& gradient, const Shape& shape) {
    if (heads == shape[1]) return gradient;
    return sum(reshape(gradient, {shape[0], shape[1], heads / shape[1], shape[2], shape[3]}), {2},
               false);
  };
  return {matrix_product(of_scores, widen(share_heads(keys, heads))),
          over_groups(matrix_product(transposed(of_scores), widen(queries)), keys.shape()),
          over_groups(matrix_product(transposed(weights), given), values.shape())};
}

}  // namespace sessile::ops
