#include <limits>

#include "frontend/aten/registry.h"
#include "ops/attention.h"
#include "ops/contraction.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::aten {
namespace {

using namespace ops;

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

AttentionOptions attention_options(Call& call) {
  const ElementType type = widen(call.tensor("query")).element();
  AttentionOptions options;
  if (const double probability = call.real("dropout_p"); probability != 0) {
    if (!call.has("keeps")) fail("dropout is not supported in it");
    options.keeps = call.tensor("keeps");
    options.dropout = probability;
  }
  if (call.has("scale")) options.scale = call.operand("scale", type);
  for (const char* mask : {"attn_mask", "attn_bias"}) {
    if (!call.has(mask)) continue;
    expect_float(call.tensor(mask));
    options.masks.push_back(call.operand(mask, type));
    options.zeroes_hidden_rows = true;
  }
  if (call.flag("is_causal")) options.window.ahead = 0;
  return options;
}

Attention attention_steps(Call& call) {
  return attention(call.tensor("query"), call.tensor("key"), call.tensor("value"),
                   attention_options(call));
}

Values attend(Call& call) {
  call.ignore({"compute_log_sumexp", "return_debug_mask"});
  const Attention steps = attention_steps(call);
  const Value logarithms = log_sum_exp(steps.masked, {3}, false);
  return {steps.result, select(equal(logarithms, -std::numeric_limits<double>::infinity()),
                               scalar_like(logarithms, 0), logarithms)};
}

Values attend_backward(Call& call) {
  const std::array gradients =
      attention_gradients(call.tensor("query"), call.tensor("key"), call.tensor("value"),
                          attention_options(call), call.tensor("grad_out"));
  return {gradients.begin(), gradients.end()};
}

Values attend_on_gpu(Call& call) {
  const Attention steps = attention_steps(call);
  return {steps.result, steps.bases, steps.factors};
}

Values attend_backward_on_gpu(Call& call) {
  const Attention saved{.bases = call.tensor("bases"),
                        .factors = call.tensor("factors"),
                        .result = call.tensor("out")};
  const std::array gradients = attention_gradients_from(
      saved, call.tensor("query"), call.tensor("key"), call.tensor("value"),
      attention_options(call), call.tensor("grad_out"));
  return {gradients.begin(), gradients.end()};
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
      attend);
  registry.add_general("_scaled_dot_product_flash_attention", [](Call& call) {
    // Its causal mask ends at the last key, where that of the others starts at the first.
    if (call.flag("is_causal") && call.tensor("query").size(2) != call.tensor("key").size(2))
      fail("a causal mask needs as many keys as queries in it");
    return attend(call);
  });
  registry.add_general("sessile::attention", attend);
  registry.add_general("sessile::attention_backward", attend_backward);
  registry.add_general("sessile::gpu_attention", attend_on_gpu);
  registry.add_general("sessile::gpu_attention_backward", attend_backward_on_gpu);
}

}  // namespace sessile::aten
