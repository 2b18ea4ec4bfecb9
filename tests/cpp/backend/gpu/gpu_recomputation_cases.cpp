#include <random>

#include "autodiff/gradient.h"
#include "backend/gpu/case_builder.h"
#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/reduction.h"

namespace sessile::testing {
namespace {

using enum ElementType;
using ops::Value;

Case forced(Case tested) {
  tested.schedules[plan::kEveryKey] = {{"recomputed", 1}};
  return tested;
}

/// All its numbers are whole, so that no order of a sum changes them.
class RandomPairs {
 public:
  explicit RandomPairs(uint64_t seed)
      : random_(seed),
        type_(pick({bfloat16, float16, float32, float32})),
        writer_(fmt::format("seed {}", seed), target(), {pick({70, 201}), pick({1, 5, 0})}),
        batch_(pick({1, 2})),
        group_(pick({1, 1, 3})),
        rows_(length("rows", {9, 66, 130})),
        keys_(length("keys", {13, 72, 200, 393})) {}

  Case make() && {
    const int64_t depth = pick({5, 16, 24, 72});
    const Value queries = operand(group_, rows_, depth);
    const Value keys = operand(1, keys_, depth);
    Value pairs = maximum(times_transposed(queries, keys), -2.0);
    if (pick({false, true})) {
      const int64_t other = pick({8, 20});
      const Value left = operand(group_, rows_, other);
      pairs = pairs * minimum(times_transposed(left, operand(1, keys_, other)), 3.0);
    }
    if (pick({false, true})) pairs = pairs - cast(writer_.input({rows_, 1}, type_), float32);
    pairs = masked(pairs);

    graph::Graph& graph = writer_.builder.graph();
    const Value narrow = cast(pairs, type_);
    const int further = pick({0, 1, 2, 3});
    if (further == 1) graph.output("largest", reduce(Operation::maximum, pairs, {3}, false).node());
    if (further == 2) graph.output("sums", sum(pairs, {1, 2}, false).node());
    if (further == 3)
      graph.output("by_keys", ops::einsum("bgqk,bgqd->bkd", {narrow, queries}).node());
    const Value values = pick({false, true}) ? keys : operand(1, keys_, pick({4, 16, 40, 128}));
    const Value mixed = pick({false, false, true}) ? matrix_product(pairs, cast(values, float32))
                                                   : matrix_product(narrow, values);
    Case result = forced(writer_.finish(cast(mixed, type_)));
    // What is not finite counts even where the mask hides it.
    std::vector<Tensor> run = result.runs[0];
    Tensor& spoiled = run[random_() % run.size()];
    spoiled = random_tensor(spoiled.type, spoiled.shape, 0);
    spoiled.set(spoiled.size() - 1, Literal::from_double(spoiled.type, HUGE_VAL));
    result.runs.push_back(run);
    return result;
  }

 private:
  template <typename Choice>
  Choice pick(std::initializer_list<Choice> choices) {
    return choices.begin()[random_() % choices.size()];
  }

  gpu::Target target() {
    gpu::Target target = gpu::typical_target(pick({80, 86, 90}));
    target.allows_tf32 = pick({false, true});
    return target;
  }

  /// The generator gives all open sizes of a run one value.
  Expr length(const char* name, std::initializer_list<int> fixed) {
    return pick({false, false, true}) ? writer_.builder.new_symbol(name) : Expr(pick(fixed));
  }

  Value operand(int64_t heads, const Expr& length, int64_t width) {
    return pick({false, false, true})
               ? move_axis(writer_.input({batch_, heads, width, length}, type_), -1, -2)
               : writer_.input({batch_, heads, length, width}, type_);
  }

  Value masked(const Value& pairs) {
    ops::Builder& builder = writer_.builder;
    const Value distances = positions_along(builder, rows_, 0, 2) - positions_along(builder, keys_);
    const Coordinates axes = axis_variables(pairs.shape());
    switch (pick({0, 1, 2, 3, 4})) {
      case 1:
        return select(broadcast_to(less(absolute(distances + 90.0), 70.0), pairs.shape()), pairs,
                      0.0) *
               2.0;
      case 2:
        return guarded_view(pairs, pairs.shape(), {axes[2] - axes[3]}, axes, scalar_like(pairs, 0));
      case 3: {
        const Value reach = cast(writer_.input({batch_, 1, 1, 1}, float32, 99), int64);
        return select(broadcast_to(less(distances, reach), pairs.shape()), scalar_like(pairs, 0),
                      pairs);
      }
      default:
        return pairs;
    }
  }

  std::mt19937 random_;
  ElementType type_;
  CaseBuilder writer_;
  int64_t batch_;
  int64_t group_;
  Expr rows_;
  Expr keys_;
};

/// Forward and backward in one graph, as JAX gives them.
Case differentiated_attention(const AttentionSizes& sizes, Masking masking) {
  Case tested = attention_case(float32, sizes, masking, {86, 1, 99 << 10});
  tested.graph =
      autodiff::differentiate(tested.graph, {{"q", "k", "v"}, {"dq", "dk", "dv"}, {"dy"}});
  for (std::vector<Tensor>& run : tested.runs)
    run.push_back(random_tensor(float32, run[0].shape, 1));
  return forced(tested);
}

Case long_keys(bool is_open) {
  constexpr int64_t kKeys = 16'500;
  CaseBuilder writer(fmt::format("long keys {:d}", is_open), {86, 1, 99 << 10}, {kKeys, 40});
  const Expr keys = is_open ? writer.builder.new_symbol("keys") : kKeys;
  const Value queries = writer.input({3, 8}, float32);
  const Value pairs = absolute(times_transposed(queries, writer.input({keys, 8}, float32)));
  Case result = forced(writer.finish(matrix_product(pairs, writer.input({keys, 4}, float32))));
  result.runs.resize(is_open ? 2 : 1);
  return result;
}

Case mask_over_no_keys() {
  CaseBuilder writer("a mask over no keys", {86, 1, 99 << 10}, {0, 70});
  const Expr keys = writer.builder.new_symbol("keys");
  const Value queries = writer.input({9, 8}, float32);
  const Value pairs = absolute(times_transposed(queries, writer.input({keys, 8}, float32)));
  const Coordinates axes = axis_variables(pairs.shape());
  const Value masked =
      guarded_view(pairs, pairs.shape(), {axes[0] - axes[1]}, axes, scalar_like(pairs, 0));
  return forced(writer.finish(matrix_product(masked, writer.input({keys, 4}, float32))));
}

}  // namespace

Case attention_gradient_case(ElementType type, const AttentionSizes& sizes, bool is_causal,
                             const gpu::Target& target) {
  const auto [groups, heads, queries, keys, head, is_open] = sizes;
  CaseBuilder writer(fmt::format("{} gradient of {}x{}x{} to {}x{}, causal {:d}", name_of(type),
                                 groups, heads, queries, keys, head, is_causal),
                     target, is_open ? std::vector<int64_t>{keys, 3} : std::vector{keys});
  const Expr length = is_open ? writer.builder.new_symbol("length") : keys;
  const Shape of_queries{1, groups * heads, is_open ? length : queries, head};
  const Value q = writer.input(of_queries, type);
  const Value k = writer.input({1, groups, length, head}, type);
  const Value v = writer.input({1, groups, length, head}, type);
  ops::AttentionOptions options;
  if (is_causal) options.window.ahead = 0;
  const auto [of_q, of_k, of_v] = attention_gradients_from(attention(q, k, v, options), q, k, v,
                                                           options, writer.input(of_queries, type));
  writer.builder.graph().output("dq", cast(of_q, type).node());
  writer.builder.graph().output("dk", cast(of_k, type).node());
  return forced(writer.finish(cast(of_v, type)));
}

std::vector<Case> random_pair_cases(uint64_t count) {
  std::vector<Case> cases;
  for (const uint64_t seed : test_seeds(count)) cases.push_back(RandomPairs(seed).make());
  return cases;
}

std::vector<Case> gradient_cases() {
  const gpu::Target small{86, 1, 99 << 10};
  return {attention_gradient_case(float32, {1, 2, 200, 210, 16}, true, small),
          attention_gradient_case(float32, {2, 1, 201, 201, 8, true}, true, {}),
          attention_gradient_case(float32, {1, 1, 20, 35, 128}, false, small),
          differentiated_attention({2, 1, 70, 200, 16}, Masking::causal),
          differentiated_attention({1, 2, 40, 50, 8, true}, Masking::none),
          mask_over_no_keys(),
          long_keys(false),
          long_keys(true)};
}

}  // namespace sessile::testing
