#pragma once

// Scaled dot-product attention, for every importer. Operands are [batch, heads, length, size], and
// a head of keys and values may serve a group of query heads.

#include <array>

#include "ops/value.h"

namespace sessile::ops {

/// Query q sees the keys from `q + offset - behind` to `q + offset + ahead`.
struct KeyWindow {
  Expr offset;
  /// If set, a further offset for each row of the batch, as a list of int64.
  Value offsets;
  /// A causal mask has zero ahead.
  std::optional<int64_t> ahead;
  std::optional<int64_t> behind;
};

/// They apply in this order.
struct AttentionOptions {
  /// A scalar. By default, the inverse root of the size of a head.
  Value scale;
  /// If positive, scores approach it as a hyperbolic tangent does.
  double cap = 0;
  /// These broadcast to the scores. Booleans hide a key where they are false, and floats are added.
  std::vector<Value> masks;
  KeyWindow window;
  /// A score for each head that takes its share and gives nothing.
  Value sinks;
  bool is_softmax_in_float64 = false;
  /// Whether a query that sees no key gives zeros, rather than NaN.
  bool zeroes_hidden_rows = false;
  /// Booleans in the shape of the weights say which of them dropout keeps. Or else integers, one
  /// for each query, are the keys from which that is drawn wherever it is needed.
  Value keeps;
  double dropout = 0;
};

struct Attention {
  Value scale;
  /// The scores after each step.
  Value scaled;
  Value capped;
  Value masked;
  Value weights;
  /// As in `Softmax`.
  Value bases;
  Value factors;
  /// In the type that products accumulate in.
  Value result;
};

Attention attention(const Value& queries, const Value& keys, const Value& values,
                    const AttentionOptions& options);

/// By the queries, keys and values, for options without a cap, sinks or a window with offsets. They
/// recompute the weights for a block of queries at a time, with only the keys that it sees.
std::array<Value, 3> attention_gradients(const Value& queries, const Value& keys,
                                         const Value& values, const AttentionOptions& options,
                                         const Value& cotangent);

/// The same for a GPU, from the forward pass's bases, factors and result. No step runs along a row
/// of scores, so the planner can compute each tile of them where it is needed.
std::array<Value, 3> attention_gradients_from(const Attention& saved, const Value& queries,
                                              const Value& keys, const Value& values,
                                              const AttentionOptions& options,
                                              const Value& cotangent);

}  // namespace sessile::ops
