#include <fmt/format.h>

#include <cmath>
#include <random>

#include "backend/gpu/gpu_cases.h"
#include "ops/contraction.h"
#include "ops/elementwise.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::testing {
namespace {

using enum ElementType;
using ops::Value;

/// Multiples of a half, from `lowest` to one. Scores are then exact, and positive values keep the
/// error of rounded weights within one unit of the result.
Tensor halves(ElementType type, std::vector<int64_t> shape, int lowest) {
  static std::mt19937 random;
  Tensor tensor = Tensor::zeros(type, std::move(shape));
  for (int64_t position = 0; position < tensor.size(); ++position) {
    const int number = 2 * lowest + static_cast<int>(random() % (3 - 2 * lowest));
    tensor.set(position, Literal::from_double(type, number / 2.0));
  }
  return tensor;
}

Value weights_of(Value scores, Masking masking) {
  ops::Builder& builder = scores.builder();
  const ElementType type = scores.element();
  if (masking != Masking::none) {
    const Value queries = positions_along(builder, scores.size(-2), 0, 2);
    const Value keys = positions_along(builder, scores.size(-1));
    // Unless the mask is causal, the first query sees nothing.
    const bool is_causal = masking == Masking::causal || masking == Masking::added;
    const Value hidden = is_causal ? less(queries, keys) : less(queries * 40.0, keys + 1.0);
    scores = masking == Masking::added
                 ? scores + broadcast_to(cast(hidden, type) * (type == float16 ? -6e4 : -1e9),
                                         scores.shape())
                 : select(broadcast_to(~hidden, scores.shape()), scores, -HUGE_VAL);
  }
  if (masking == Masking::guarded) {
    const Value wide = widen(scores);
    const Value each =
        exponential(wide - maximum(reduce(Operation::maximum, wide, {3}, true), -1e30));
    return cast(each * (1.0 / maximum(sum(each, {3}, true), 1.0)), type);
  }
  const Value weights = softmax(scores, {3});
  if (masking != Masking::zeroed) return weights;
  return select(~equal(weights, weights), scalar_like(weights, 0), weights);
}

}  // namespace

Case attention_case(ElementType type, const AttentionSizes& sizes, Masking masking,
                    const gpu::Target& target) {
  const auto [groups, heads, queries, keys, head, is_open] = sizes;
  Case result{{},
              fmt::format("{} attention of {}x{}x{} to {}x{}, masking {}", name_of(type), groups,
                          heads, queries, keys, head, static_cast<int>(masking)),
              target};
  ops::Builder builder;
  const Expr length = is_open ? builder.new_symbol("keys") : keys;
  const auto input = [&](const char* name, const Shape& shape) {
    return Value(builder, builder.graph().parameter(name, {type, shape}));
  };
  const Value q = input("q", {groups, heads, queries, head});
  const Value k = input("k", {groups, 1, length, head});
  const Value v = input("v", {groups, 1, length, head});
  const Value scores = cast(matrix_product(q, move_axis(k, 3, 2)), type) * 0.5;
  const Value mixed = matrix_product(weights_of(scores, masking), v);
  builder.graph().output("y", cast(mixed, target.allows_tf32 ? bfloat16 : type).node());
  result.graph = std::move(builder.graph());
  for (const int64_t count : is_open ? std::vector<int64_t>{keys, 3} : std::vector{keys}) {
    result.runs.push_back({halves(type, {groups, heads, queries, head}, -1),
                           halves(type, {groups, 1, count, head}, -1),
                           halves(type, {groups, 1, count, head}, 0)});
  }
  return result;
}

std::vector<Case> attention_cases() {
  using enum Masking;
  const gpu::Target small{86, 1, 99 << 10};
  gpu::Target tf32;
  tf32.allows_tf32 = true;
  return {attention_case(bfloat16, {2, 1, 130, 136, 32}, causal, small),
          attention_case(float16, {1, 2, 35, 71, 72}, zeroed, small),
          attention_case(bfloat16, {2, 4, 1, 300, 32}, none, {}),
          attention_case(bfloat16, {3, 1, 1, 270, 16, true}, none, {}),
          attention_case(float32, {2, 1, 70, 50, 24}, guarded, small),
          attention_case(float32, {1, 1, 120, 4200, 8, true}, zeroed, small),
          attention_case(float32, {1, 1, 3, 521, 16}, guarded, {}),
          attention_case(float32, {1, 2, 2, 257, 8}, zeroed, {}),
          attention_case(float32, {1, 1, 40, 100, 24}, causal, tf32)};
}

std::vector<Case> group_attention_cases() {
  using enum Masking;
  const gpu::Target hopper{90, 2};
  std::vector<Case> cases{attention_case(bfloat16, {3, 1, 130, 136, 64}, none, hopper),
                          attention_case(float16, {1, 2, 135, 131, 72}, zeroed, hopper),
                          attention_case(bfloat16, {1, 3, 24, 300, 128}, guarded, {90, 1}),
                          attention_case(bfloat16, {2, 1, 70, 261, 32, true}, causal, hopper),
                          attention_case(bfloat16, {1, 1, 64, 1024, 16}, none, hopper),
                          attention_case(float16, {1, 1, 400, 130, 16}, added, hopper)};
  cases.back().schedules[plan::kEveryKey] = {{"groups", 3}};
  cases[1].schedules[plan::kEveryKey] = {{"turns", 0}};
  return cases;
}

std::vector<Case> skipping_cases() {
  using enum Masking;
  const gpu::Target small{86, 1, 99 << 10};
  gpu::Target tf32{80, 1, 163 << 10};
  tf32.allows_tf32 = true;
  std::vector<Case> cases{attention_case(bfloat16, {1, 1, 260, 776, 16}, added, {90, 2}),
                          attention_case(float32, {1, 2, 140, 390, 16}, causal, tf32),
                          attention_case(float32, {2, 1, 150, 200, 8, true}, added, small),
                          attention_case(float32, {1, 1, 150, 200, 8}, zeroed, small)};
  // The last key is hidden from all, but counts if it is huge or its value is not a number.
  for (const auto& [input, value] : {std::pair(1, 1e30), std::pair(2, std::nan(""))}) {
    for (const int number : {0, 2}) {
      std::vector<Tensor> run = cases[number].runs[0];
      Tensor& operand = run[input] = halves(run[input].type, run[input].shape, 0);
      operand.set(operand.size() - 1, Literal::from_double(operand.type, value));
      cases[number].runs.push_back(run);
    }
  }
  return cases;
}

}  // namespace sessile::testing
