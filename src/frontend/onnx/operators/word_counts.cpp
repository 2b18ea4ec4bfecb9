// TfIdfVectorizer, on integers.

#include <algorithm>

#include "frontend/onnx/registry.h"
#include "ops/elementwise.h"
#include "ops/indexing.h"
#include "ops/movement.h"
#include "ops/reduction.h"

namespace sessile::onnx {
namespace {

using namespace ops;

Value list_of(Builder& builder, std::span<const int64_t> numbers) {
  const Tensor list = Tensor::zeros(ElementType::int64, {std::ssize(numbers)});
  std::ranges::copy(numbers, reinterpret_cast<int64_t*>(list.data.get()));
  return {builder, list};
}

/// How often each row has each of `grams`, with up to `skips` other words between its own.
Value occurrences(const Value& rows, const Value& grams, int64_t skips) {
  const Expr& length = grams.size(1);
  const Shape shape = {rows.size(0), grams.size(0),
                       minimum(length == 1 ? 0 : skips, rows.size(1)) + 1, rows.size(1), length};
  const Coordinates at = axis_variables(shape);
  const Expr position = at[3] + at[4] * (at[2] + 1);
  const Value words = view(grams, shape, {at[1], at[4]});
  const Value found = guarded_view(rows, shape, {rows.size(1) - 1 - position}, {at[0], position},
                                   scalar_like(rows, 0));
  const Value is_inside =
      guarded_view(boolean_scalar(rows.builder(), true), shape, {rows.size(1) - 1 - position}, {},
                   boolean_scalar(rows.builder(), false));
  const Value matches = reduce(Operation::bitwise_and, is_inside & equal(found, words), {4}, false);
  return sum(cast(matches, ElementType::float32), {2, 3}, false);
}

Value count_words(Call& call) {
  if (call.has("pool_strings")) fail("strings are not supported");
  const Value input = call.input(0);
  if (!is_integer(input.element()) || input.rank() < 1 || input.rank() > 2)
    fail("expected integers of rank 1 or 2, found {}", describe(input));
  Builder& builder = call.builder();
  const Value rows = cast(input.rank() == 1 ? unsqueeze(input, {0}) : input, ElementType::int64);
  const std::vector<int64_t> pool = call.integers("pool_int64s");
  const std::vector<int64_t> places = call.integers("ngram_indexes");
  std::vector<int64_t> starts = call.integers("ngram_counts");
  starts.push_back(std::ssize(pool));
  const int64_t shortest = call.integer("min_gram_length");
  const int64_t longest = call.integer("max_gram_length");
  const int64_t skips = call.integer("max_skip_count");
  if (places.empty() || std::ranges::min(places) < 0 ||
      std::ranges::max(places) >= kLargestTensorElements || starts[0] < 0 ||
      !std::ranges::is_sorted(starts) || skips < 0)
    fail(
        "expected counts that ascend within the pool, and indexes and skips that are not negative");
  Value counts = broadcast_to(scalar(builder, {ElementType::float32, 0}),
                              {rows.size(0), std::ranges::max(places) + 1});
  int64_t seen = 0;
  for (int64_t length = 1; length < std::ssize(starts); ++length) {
    const int64_t count = (starts[length] - starts[length - 1]) / length;
    if (seen + count > std::ssize(places)) fail("expected an index for each n-gram of the pool");
    const std::span own = std::span(places).subspan(seen, count);
    seen += count;
    if (count == 0 || length < shortest || length > longest) continue;
    const Value grams =
        list_of(builder, std::span(pool).subspan(starts[length - 1], count * length));
    const Value found = occurrences(rows, reshape(grams, {count, length}), skips);
    counts = scatter_elements(counts, broadcast_to(list_of(builder, own), found.shape()), found, 1,
                              Operation::add);
  }
  const Value weights = call.has("weights") ? conform(Value(builder, call.float_list("weights")),
                                                      {counts.size(1)}, "the weights")
                                            : scalar_like(counts, 1);
  const auto [counts_all, is_weighted] = call.choose<std::pair<bool, bool>>(
      "mode", {{"TF", {true, false}}, {"IDF", {false, true}}, {"TFIDF", {true, true}}});
  if (!counts_all) counts = minimum(counts, 1.0);
  if (is_weighted) counts = counts * weights;
  return input.rank() == 1 ? squeeze(counts, {0}) : counts;
}

}  // namespace

void add_word_counts(Registry& registry) { registry.add("TfIdfVectorizer", count_words); }

}  // namespace sessile::onnx
