#include <cmath>
#include <limits>

#include "frontend/onnx/operators/attention.h"
#include "frontend/onnx/operators/control_flow.h"
#include "frontend/onnx/registry.h"
#include "ops/attention.h"
#include "ops/contraction.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::onnx {
namespace {

using namespace ops;

constexpr double kHidden = -std::numeric_limits<double>::infinity();

/// The input as [batch, heads, length, size]. One of rank 3 is [batch, length, heads * size].
Value heads_of(Call& call, int position, std::string_view heads_name) {
  const Value input = call.input(position);
  expect_float(input);
  if (input.rank() == 4) {
    call.ignore({heads_name});
    return input;
  }
  return split_heads(input, call.integer(heads_name));
}

/// The reverse, if input 0 has rank 3.
Value like_input(Call& call, const Value& result) {
  return call.input(0).rank() == 4 ? result : merge_heads(result);
}

AttentionOptions with_scale(Call& call) {
  AttentionOptions options;
  if (call.has("scale"))
    options.scale =
        scalar(call.builder(), Literal::from_double(ElementType::float64, call.real("scale")));
  return options;
}

/// Adds the mask, causality, the window and the valid lengths.
void add_masks(Call& call, const Expr& queries, const Expr& keys, AttentionOptions& options) {
  Builder& builder = call.builder();
  if (Value mask = call.optional_input(3)) {
    if (mask.rank() > 0 && call.opset() >= 24) {
      Shape missing(mask.rank());
      missing.back() = keys - mask.size(-1);
      builder.require(missing.back(), "the mask is longer than the keys");
      mask = pad(mask, Shape(mask.rank()), missing, PadMode::constant,
                 scalar_like(mask, mask.element() == ElementType::boolean ? 0 : kHidden));
    }
    options.masks.push_back(mask);
  }
  KeyWindow& window = options.window;
  if (const Value past = call.optional_input(4)) {
    window.offset = past.size(2);
  } else if (const Value valid = call.optional_input(6)) {
    window = {-queries, valid};
    options.masks.push_back(less(positions_along(builder, keys), along_axis(valid, 0, 4)));
  }
  if (const int64_t size = call.integer("left_window_size", -1); size >= 0) window.behind = size;
  if (const int64_t size = call.integer("right_window_size", -1); size >= 0) window.ahead = size;
  if (call.flag("is_causal")) window.ahead = 0;
  options.zeroes_hidden_rows = call.optional_input(3) || call.optional_input(6) || window.behind;
}

Operands attend(Call& call) {
  const Value queries = heads_of(call, 0, "q_num_heads");
  Value keys = heads_of(call, 1, "kv_num_heads");
  Value values = heads_of(call, 2, "kv_num_heads");
  if (call.optional_input(4)) {
    keys = concatenate({call.input(4), keys}, normalize_axis(2, call.input(4).rank()));
    values = concatenate({call.input(5), values}, normalize_axis(2, call.input(5).rank()));
  }
  AttentionOptions options = with_scale(call);
  options.cap = call.real("softcap", 0);
  add_masks(call, queries.size(2), keys.size(2), options);
  // Less precision than float32 is never used.
  options.is_softmax_in_float64 =
      call.type("softmax_precision", ElementType::float32) == ElementType::float64;
  const Attention steps = attention(queries, keys, values, options);
  const std::array stages = {steps.scaled, steps.capped, steps.masked, steps.weights};
  const int64_t stage = call.integer("qk_matmul_output_mode", 0);
  if (stage < 0 || stage >= std::ssize(stages))
    fail("qk_matmul_output_mode {} is not supported", stage);
  return {like_input(call, cast(steps.result, queries.element())), keys, values,
          cast(stages.at(stage), queries.element())};
}

Value rotary_embedding(Call& call) {
  const Value input = widen(heads_of(call, 0, "num_heads"));
  const int64_t stated = call.integer("rotary_embedding_dim", 0);
  const Expr rotated = stated > 0 ? stated : input.size(3);
  const Expr half = rotated / 2;
  call.builder().require(minimum(input.size(3) - rotated, -(rotated % 2)),
                         fmt::format("cannot rotate {} of a head's {} elements", to_string(rotated),
                                     to_string(input.size(3))));
  const auto table = [&](int position) {
    Value rows = widen(call.input(position));
    if (const Value ids = call.optional_input(3))
      rows = gather(rows, ids, normalize_axis(0, rows.rank()));
    if (rows.rank() != 3) fail("expected angles of rank 3, found {}", describe(rows));
    return broadcast_to(unsqueeze(rows, {1}), join(part(input.shape(), 0, 3), {half}));
  };
  const Value cosine = table(1);
  const Value sine = table(2);
  const Value whole = rotate(input, cosine, sine, call.flag("interleaved"));
  return like_input(call, cast(whole, call.input(0).element()));
}

Value flex_attention(Call& call) {
  const Value queries = call.input(0);
  for (const int position : {0, 1, 2}) {
    expect_float(call.input(position));
    if (call.input(position).rank() != 4)
      fail("expected a tensor of rank 4, found {}", describe(call.input(position)));
  }
  Value scores = attention(queries, call.input(1), call.input(2), with_scale(call)).scaled;
  scores = cast(scores, call.type("softmax_precision", scores.element()));
  if (call.has("score_mod")) scores = apply_graph(call, "score_mod", scores);
  Value shares = softmax(scores, {3});
  if (call.has("prob_mod")) shares = apply_graph(call, "prob_mod", shares);
  const Value values = cast(share_heads(call.input(2), queries.size(1)), shares.element());
  return cast(matrix_product(shares, values), queries.element());
}

}  // namespace

Value split_heads(const Value& input, int64_t heads) {
  if (input.rank() != 3) fail("expected a tensor of rank 3, found {}", describe(input));
  if (heads < 1) fail("expected a positive number of heads, found {}", heads);
  return move_axis(reshape(input, {input.size(0), input.size(1), heads, input.size(2) / heads}), 2,
                   1);
}

Value merge_heads(const Value& heads) {
  return reshape(move_axis(heads, 1, 2),
                 {heads.size(0), heads.size(2), heads.size(1) * heads.size(3)});
}

Value rotate(const Value& heads, const Value& cosine, const Value& sine, bool is_interleaved) {
  const Expr& half = cosine.size(-1);
  const int64_t step = is_interleaved ? 2 : 1;
  heads.builder().require(heads.size(3) - 2 * half, "there are more angles than pairs in a head");
  const Value first = slice(heads, 3, 0, half, step);
  const Value second = slice(heads, 3, is_interleaved ? 1 : half, half, step);
  const Value real = first * cosine - second * sine;
  const Value imaginary = first * sine + second * cosine;
  const Value turned =
      is_interleaved ? reshape(concatenate({unsqueeze(real, {4}), unsqueeze(imaginary, {4})}, 4),
                               join(part(heads.shape(), 0, 3), {2 * half}))
                     : concatenate({real, imaginary}, 3);
  return concatenate({turned, slice(heads, 3, 2 * half, heads.size(3) - 2 * half)}, 3);
}

void add_attention(Registry& registry) {
  registry.add("ai.onnx.preview.FlexAttention", flex_attention);
  registry.add_general("Attention", attend);
  registry.add("RotaryEmbedding", rotary_embedding);
}

}  // namespace sessile::onnx
