// ONNX Runtime's own attention operators. Heads are [batch, heads, length, size] throughout.

#include "frontend/onnx/operators/attention.h"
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

/// A setting that only its default is known for.
void expect_default(Call& call, std::string_view name, int64_t usual = 0) {
  if (call.integer(name, usual) != usual)
    fail("{} = {} is not supported", name, call.integer(name));
}

AttentionOptions with_scale(Call& call) {
  AttentionOptions options;
  if (const double scale = call.real("scale", 0); scale != 0)
    options.scale = scalar(call.builder(), Literal::from_double(ElementType::float64, scale));
  return options;
}

Value merged_attention(const Value& queries, const Value& keys, const Value& values,
                       const AttentionOptions& options) {
  return merge_heads(cast(attention(queries, keys, values, options).result, values.element()));
}

/// Which keys a mask of lengths, or of flags, leaves visible.
Value visible_keys(const Value& mask, const Shape& shape) {
  if (mask.rank() == 2 || mask.rank() == 3)
    return unsqueeze(less(0.0, mask), mask.rank() == 2 ? std::vector{1, 2} : std::vector{1});
  if (mask.rank() != 1) fail("a mask of rank {} is not supported", mask.rank());
  const Value keys = positions_along(mask.builder(), shape[3]);
  const auto bounds = [&](const Value& list) {
    return along_axis(cast(list, ElementType::int64), 0, 4);
  };
  // The starts follow the ends, if the mask is long enough for both.
  const Expr& batch = shape[0];
  const Expr has_starts = is_less(batch, mask.size(0));
  const Expr excess = mask.size(0) - batch * (1 + has_starts);
  mask.builder().require(minimum(excess, -excess),
                         "the mask must have one or two bounds for each row");
  const Value before_end = less(keys, bounds(slice(mask, 0, 0, batch)));
  if (has_starts == 0) return before_end;
  const Value starts = bounds(slice(mask, 0, mask.size(0) - batch, batch));
  return before_end & ~less(keys, starts * index_scalar(mask.builder(), has_starts));
}

Value attend(Call& call, const Value& queries, const Value& keys, const Value& values,
             const Expr& past, int mask_input) {
  Builder& builder = call.builder();
  const Shape shape = {queries.size(0), queries.size(1), queries.size(2), keys.size(2)};
  AttentionOptions options = with_scale(call);
  const double filtered = call.real("mask_filter_value", -10000);
  if (const Value bias = call.optional_input(5)) options.masks.push_back(widen(bias));
  if (const Value mask = call.optional_input(mask_input))
    options.masks.push_back(
        select(visible_keys(mask, shape), scalar_like(widen(queries), 0), filtered));
  if (call.flag("unidirectional") && shape[3] == past + shape[2]) {
    options.window = {.offset = past, .ahead = 0};
  } else if (call.flag("unidirectional")) {
    // The last query sees all keys, also if there are more new ones than queries.
    const Value places = positions_along(builder, shape[2], 0, 2);
    options.masks.push_back(
        less_or_equal(positions_along(builder, shape[3]), places + index_scalar(builder, past)) |
        equal(places, index_scalar(builder, shape[2] - 1)));
  }
  return merged_attention(queries, keys, values, options);
}

Operands projected_attention(Call& call) {
  expect_default(call, "do_rotary");
  expect_default(call, "past_present_share_buffer");
  call.ignore({"rotary_embedding_dim"});
  const Value input = call.input(0);
  Value all = matrix_product(input, call.input(1));
  if (const Value bias = call.optional_input(2)) all = all + widen(bias);
  if (all.rank() != 3) fail("expected an input of rank 3, found {}", describe(input));
  const std::vector<int64_t> stated = call.integers("qkv_hidden_sizes", std::vector<int64_t>());
  const Shape widths =
      stated.size() == 3 ? Shape(stated.begin(), stated.end()) : Shape(3, all.size(2) / 3);
  check_limits(widths);
  call.builder().unify(all.size(2), widths[0] + widths[1] + widths[2],
                       "the weights' width and the sum of the hidden sizes");
  std::vector<Value> parts;
  Expr start = 0;
  for (const Expr& width : widths) {
    parts.push_back(
        split_heads(cast(slice(all, 2, start, width), input.element()), call.integer("num_heads")));
    start = start + width;
  }
  const Value past = call.optional_input(4);
  if (past && (past.rank() != 5 || past.size(0) != 2))
    fail("expected a past of keys and values, found {}", describe(past));
  for (size_t side = 1; past && side < 3; ++side)
    parts[side] = concatenate({take(past, 0, static_cast<int64_t>(side) - 1), parts[side]}, 2);
  return {attend(call, parts[0], parts[1], parts[2], past ? past.size(3) : 0, 3),
          call.wants_output(1)
              ? concatenate({unsqueeze(parts[1], {0}), unsqueeze(parts[2], {0})}, 0)
              : Value()};
}

Operands multi_head_attention(Call& call) {
  const Value bias = call.optional_input(3);
  std::vector<Value> parts;
  Expr start = 0;
  for (int position = 0; position < 3; ++position) {
    // The queries may hold all three, and the keys the values too.
    int source = position;
    while (source > 0 && !call.optional_input(source)) --source;
    Value input = call.input(source);
    if (input.rank() == 5) {
      if (input.size(3) != 3 - source)
        fail("expected {} packed tensors, found {}", 3 - source, describe(input));
      input = merge_heads(move_axis(take(input, 3, position - source), 2, 1));
    } else if (source != position) {
      fail("input {} is missing", position);
    }
    // Keys and values that come as heads have their bias already.
    if (input.rank() == 3 && bias) {
      call.builder().require(bias.size(0) - start - input.size(2), "the bias is too short");
      input = input + slice(bias, 0, start, input.size(2));
      start = start + input.size(2);
    }
    parts.push_back(
        input.rank() == 4 && position > 0 ? input : split_heads(input, call.integer("num_heads")));
  }
  const Value past = call.optional_input(6);
  for (int side = 1; past && side < 3; ++side)
    parts[side] = concatenate({call.input(5 + side), parts[side]}, normalize_axis(2, past.rank()));
  return {attend(call, parts[0], parts[1], parts[2], past ? past.size(2) : 0, 4), parts[1],
          parts[2]};
}

/// By the angles in two inputs' rows at the positions, which are [batch or 1, length].
Value rotated(Call& call, const Value& heads, const Value& positions, int first_table,
              bool is_interleaved) {
  const auto table = [&](int position) {
    if (call.input(position).rank() != 2)
      fail("expected angles of rank 2, found {}", describe(call.input(position)));
    return unsqueeze(widen(gather(call.input(position), positions, 0)), {1});
  };
  return cast(rotate(widen(heads), table(first_table), table(first_table + 1), is_interleaved),
              heads.element());
}

Value rotary_embedding(Call& call) {
  expect_default(call, "is_packed_batching");
  if (call.real("scale", 1) != 1) fail("a scale is not supported");
  const Value input = call.input(0);
  const Expr width = 2 * call.input(2).size(-1);
  const int64_t stated = call.integer("rotary_embedding_dim", 0);
  if (stated != 0) call.builder().unify(width, stated, "rotary_embedding_dim and twice the angles");
  int64_t count = call.integer("num_heads", 0);
  if (count == 0 && input.rank() == 3)
    count = (input.size(2) / maximum(width, 1)).constant().value_or(0);
  const Value heads = input.rank() == 4 ? input : split_heads(input, count);
  Value positions = call.input(1);
  if (positions.rank() < 2)
    positions =
        as_scalar(positions) + unsqueeze(positions_along(call.builder(), heads.size(2)), {0});
  const Value result = rotated(call, heads, positions, 2, call.flag("interleaved"));
  return input.rank() == 4 ? result : merge_heads(result);
}

// The cache is a buffer, of which each row of the batch has filled its own length.
Operands grouped_query_attention(Call& call) {
  Builder& builder = call.builder();
  expect_default(call, "qk_output");
  const int64_t heads = call.integer("num_heads");
  const int64_t shared = call.integer("kv_num_heads");
  if (std::min(heads, shared) < 1 || std::max(heads, shared) > kLargestTensorElements)
    fail("expected positive numbers of heads");
  std::vector<Value> parts;
  if (call.optional_input(1)) {
    parts = {split_heads(call.input(0), heads), split_heads(call.input(1), shared),
             split_heads(call.input(2), shared)};
  } else {
    const Value all = split_heads(call.input(0), heads + 2 * shared);
    parts = {slice(all, 1, 0, heads), slice(all, 1, heads, shared),
             slice(all, 1, heads + shared, shared)};
  }
  const Expr batch = parts[0].size(0);
  const Expr length = parts[0].size(2);
  const Expr total = sizes_of(reshape(call.input(6), {1}))[0];
  const Value filled = reshape(cast(call.input(5), ElementType::int64), {batch, 1}) + 1.0;
  // A first prompt is padded on the right, so that it starts at zero whatever its length.
  const Value before =
      (filled - index_scalar(builder, length)) * index_scalar(builder, is_less(length, total));
  const Value places = before + positions_along(builder, length, 1, 2);
  const bool is_interleaved = call.flag("rotary_interleaved");
  Value positions = places;
  if (call.optional_input(9)) {
    // A first prompt counts on from the first position that is given.
    const Value given = call.input(9);
    const Value first = slice(slice(given, 0, 0, 1), 1, 0, 1);
    positions = select(less(index_scalar(builder, length), index_scalar(builder, total)), given,
                       first + places);
  }
  if (call.flag("do_rotary")) {
    for (const int side : {0, 1})
      parts[side] = rotated(call, parts[side], positions, 7, is_interleaved);
  } else {
    call.optional_input(7), call.optional_input(8);
  }
  for (const int side : {1, 2}) {
    const Value past = call.optional_input(2 + side);
    Value cache = past ? past : slice(parts[side], 2, 0, 0);
    if (cache.rank() != 4) fail("expected a cache of rank 4, found {}", describe(cache));
    cache = pad(cache, Shape(4), {0, 0, maximum(total - cache.size(2), 0), 0});
    const Value added = conform(parts[side], {cache.size(0), cache.size(1), length, cache.size(3)},
                                "the new keys or values");
    const Coordinates at = axis_variables(added.shape());
    parts[side] = scatter_window(
        cache, added,
        {{at[0]}, {at[1]}, {0, unsqueeze(places, {1, 3}), cache.size(2) - 1, true}, {at[3]}}, {});
  }
  AttentionOptions options = with_scale(call);
  options.cap = call.real("softcap", 0);
  if (const Value bias = call.optional_input(10)) options.masks.push_back(widen(bias));
  options.window = {.offsets = reshape(before, {batch}), .ahead = 0};
  const int64_t window = call.integer("local_window_size", -1);
  if (window >= 0) options.window.behind = window - 1;
  options.sinks = call.optional_input(11);
  if (call.integer("smooth_softmax", 0) > 0 && !options.sinks)
    options.sinks = scalar_like(parts[0], 0);
  // What was never written may be anything, and must not meet a weight of zero. A row's last value
  // stands in for it.
  const Shape seen = {batch, shared, total, parts[2].size(3)};
  const Coordinates at = axis_variables(seen);
  const Value written = minimum(positions_along(builder, total, 2, 4),
                                unsqueeze(before, {2, 3}) + index_scalar(builder, length - 1));
  const Value values =
      gather_window(parts[2], seen, {{at[0]}, {at[1]}, {0, written, total - 1}, {at[3]}});
  Value result = merged_attention(parts[0], slice(parts[1], 2, 0, total), values, options);
  // An empty window sums no values.
  if (window == 0) result = broadcast_to(scalar_like(result, 0), result.shape());
  return {result, parts[1], parts[2]};
}

}  // namespace

void add_onnxruntime_attention(Registry& registry) {
  registry.add_general("com.microsoft.Attention", projected_attention);
  registry.add_general("com.microsoft.GroupQueryAttention", grouped_query_attention);
  registry.add_general("com.microsoft.MultiHeadAttention", multi_head_attention);
  registry.add("com.microsoft.RotaryEmbedding", rotary_embedding);
}

}  // namespace sessile::onnx
