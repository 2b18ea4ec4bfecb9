#include <limits>

#include "frontend/aten/registry.h"
#include "ops/contraction.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::aten {
namespace {

using namespace ops;

Value transposed(const Value& matrices) { return move_axis(matrices, -1, -2); }

/// beta * self + alpha * (left right). A NaN in a term whose factor is zero has no effect.
Value product_and_sum(Call& call, std::string_view left, std::string_view right) {
  const Value product = matrix_product(call.tensor(left), call.tensor(right));
  const auto times = [&](const Value& term, std::string_view name) {
    if (call.known_number(name) == 1) return term;
    const Value factor = call.operand(name, term.element());
    const bool may_vanish = call.known_number(name).value_or(0) == 0;
    return may_vanish ? select(~equal(factor, 0.0), term * factor, 0.0) : term * factor;
  };
  return times(product, "alpha") + times(call.operand("self", product.element()), "beta");
}

/// What the forward and the backward pass of attention share.
struct Attention {
  explicit Attention(Call& call)
      : queries(call.tensor("query")),
        keys(share_heads(call.tensor("key"), queries.size(1))),
        values(share_heads(call.tensor("value"), queries.size(1))),
        scores(matrix_product(queries, transposed(keys))) {
    Builder& builder = call.builder();
    if (call.real("dropout_p") != 0) fail("dropout is not supported in it");
    scale = call.has("scale")
                ? call.operand("scale", scores.element())
                : 1.0 / square_root(cast(index_scalar(builder, queries.size(3)), scores.element()));
    scores = scores * scale;
    for (const char* mask : {"attn_mask", "attn_bias"}) {
      if (!call.has(mask)) continue;
      expect_float(call.tensor(mask));
      scores = scores + call.operand(mask, scores.element());
      is_masked = true;
    }
    if (call.flag("is_causal")) {
      const Value is_visible = less_or_equal(positions_along(builder, keys.size(2)),
                                             positions_along(builder, queries.size(2), 0, 2));
      scores = select(is_visible, scores, -std::numeric_limits<double>::infinity());
    }
  }

  Value queries, keys, values, scores, scale;
  bool is_masked = false;
};

Values attention(Call& call) {
  const Attention given(call);
  call.ignore({"compute_log_sumexp", "return_debug_mask"});
  const Value weights =
      given.is_masked ? guarded_softmax(given.scores, {3}) : softmax(given.scores, {3});
  const Value logarithms = log_sum_exp(given.scores, {3}, false);
  return {matrix_product(cast(weights, given.values.element()), given.values),
          select(equal(logarithms, -std::numeric_limits<double>::infinity()),
                 scalar_like(logarithms, 0), logarithms)};
}

Values attention_gradients(Call& call) {
  const Attention given(call);
  const Value cotangent = widen(call.tensor("grad_out"));
  const Value weights = exponential(given.scores - unsqueeze(call.operand("logsumexp"), {3}));
  const Value common = sum(cotangent * call.operand("out"), {3}, true);
  const Value of_scores =
      weights * (matrix_product(cotangent, transposed(widen(given.values))) - common) * given.scale;
  const auto over_groups = [&](const Value& gradient, size_t position) {
    const Shape& shape = call.shape(position);
    if (gradient.size(1) == shape[1]) return gradient;
    return sum(
        reshape(gradient, {shape[0], shape[1], gradient.size(1) / shape[1], shape[2], shape[3]}),
        {2}, false);
  };
  return {matrix_product(of_scores, widen(given.keys)),
          over_groups(matrix_product(transposed(of_scores), widen(given.queries)), 1),
          over_groups(matrix_product(transposed(weights), cotangent), 2)};
}

}  // namespace

void add_products(Registry& registry) {
  const auto product_with = [](std::string_view right) {
    return [right](Call& call) { return matrix_product(call.tensor(), call.tensor(right)); };
  };
  registry.add("mm bmm _int_mm", product_with("mat2"));
  registry.add("mv", product_with("vec"));
  registry.add("dot", product_with("tensor"));
  registry.add("addmm", [](Call& call) { return product_and_sum(call, "mat1", "mat2"); });
  registry.add("baddbmm", [](Call& call) { return product_and_sum(call, "batch1", "batch2"); });
  registry.add("addmv", [](Call& call) { return product_and_sum(call, "mat", "vec"); });
  registry.add_general(
      "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_cudnn_attention "
      "_scaled_dot_product_efficient_attention",
      attention);
  registry.add_general("_scaled_dot_product_flash_attention", [](Call& call) {
    // Its causal mask ends at the last key, where that of the others starts at the first.
    if (call.flag("is_causal") && call.tensor("query").size(2) != call.tensor("key").size(2))
      fail("a causal mask needs as many keys as queries in it");
    return attention(call);
  });
  registry.add_general("_scaled_dot_product_flash_attention_for_cpu_backward", attention_gradients);
}

}  // namespace sessile::aten
