#include "backend/gpu/schedule/masks.h"

#include <algorithm>
#include <cmath>
#include <ranges>

#include "backend/gpu/schedule/key_tables.h"
#include "plan/analysis/access.h"
#include "plan/analysis/known_values.h"
#include "plan/cost/alternatives.h"
#include "plan/ir/arithmetic.h"

namespace sessile::gpu {
namespace {

using plan::Scalar;
using plan::ScalarKind;
using enum plan::Attention::Role;

constexpr ElementType kType = ElementType::float32;
constexpr ElementType kIndex = ElementType::int64;

Scalar number(double value) { return plan::make_number(kType, value); }

/// Masks are judged for products up to this, and nothing is skipped where one could be larger.
double largest_product(const Scalar& score) {
  bool has_float16 = false;
  plan::visit({score}, [&](const Scalar& node) {
    has_float16 = has_float16 || node->type == ElementType::float16;
  });
  return has_float16 ? 0x1p14 : 0x1p26;
}

/// The score without its masks, and whether they leave it as it is.
std::pair<Scalar, Scalar> unmasked(const Scalar& score) {
  Scalar is_plain = plan::make_literal({ElementType::boolean, 1});
  const Scalar plain = plan::rewrite({score}, {}, [&](const Scalar& node) {
    const bool is_select = is(node, Operation::select);
    if (!is_select && !is(node, Operation::add)) return node;
    const Scalar& first = node->operands[is_select ? 1 : 0];
    const Scalar& second = node->operands.back();
    const bool is_first = uses_reduced(first);
    if (is_first == uses_reduced(second)) return node;
    const Scalar passes =
        !is_select ? plan::apply(Operation::equal,
                                 {is_first ? second : first, plan::make_number(node->type, 0)})
        : is_first ? node->operands[0]
                   : plan::apply(Operation::bitwise_not, {node->operands[0]});
    is_plain = plan::apply(Operation::bitwise_and, {is_plain, passes});
    return is_first ? first : second;
  })[0];
  return {plain, is_plain};
}

/// For reports. It looks at the corner of some blocks that a causal mask would hide last.
int visible_percent(const FusedAttention& attention, const plan::Plan& plan) {
  constexpr int64_t kSamples = 16;
  const Product& scoring = attention.scoring;
  const Tiling& tiling = attention.scoring_tiles;
  const int64_t rows = count_of(scoring.rows).constant().value_or(0);
  const int64_t steps =
      ceiling_divide(count_of(scoring.columns), tiling.columns).constant().value_or(0);
  if (rows == 0 || steps == 0) return 100;
  const Scalar score = cast(with_reduced(attention.score, number(0)), kType);
  int64_t visible = 0;
  for (int64_t sample = 0; sample < kSamples; ++sample) {
    const int64_t tile = (2 * sample + 1) * rows / (2 * kSamples) / tiling.rows;
    const auto is_hidden = [&](int64_t step) {
      Substitution place = digits_of(scoring.rows, std::min((tile + 1) * tiling.rows, rows) - 1);
      place.merge(digits_of(scoring.columns, step * tiling.columns));
      const auto value = known_value(substitute(score, place), plan);
      return value && value->as_double() < -2 * largest_product(score);
    };
    visible += *std::ranges::partition_point(
        std::views::iota(int64_t{1}, steps + 1),
        [&](int64_t step) { return step < steps && !is_hidden(step); });
  }
  return static_cast<int>(100 * visible / (kSamples * steps));
}

}  // namespace

MaskBounds::Found MaskBounds::examine(const FusedAttention& attention,
                                      const std::vector<Expr>& batches, const Expr& runs,
                                      std::vector<plan::Kernel>& kernels) {
  const Scalar& score = attention.score;
  const Expr& row = attention.scoring.rows[0];
  const Expr& key = attention.scoring.columns[0];
  const std::vector<Expr> lines = with(batches, row);
  Found found{by_position(score, with(lines, key)), extents_of(with(lines, key))};
  found.sizes.insert(found.sizes.end(), {attention.scoring_tiles.rows, runs});
  if (const Found* earlier = find(found)) return *earlier;

  const auto at = [&](double product) { return cast(with_reduced(score, number(product)), kType); };
  const bool is_fixed =
      count_of(with(lines, key)).constant() && is_known_before_running(at(0), plan_);
  const Reducer reducer{plan_, attention.stages[kScores],
                        is_fixed ? plan::Storage::prepared : plan::Storage::workspace};
  std::vector<plan::Kernel>& list = is_fixed ? plan_.preparation : kernels;
  const double reach = largest_product(score);
  const Scalar least_maximum = reducer.add(list, lines, {Operation::maximum, {key}, at(-reach)});
  const Scalar vanishes = plan::apply(
      Operation::less,
      {plan::apply(Operation::subtract, {at(reach), least_maximum}), number(plan::kUnderflow)});
  const Scalar visible =
      reducer.add(list, lines, {Operation::maximum, {key}, select_index(vanishes, 0, key + 1)});
  const Scalar plain = reducer.add(
      list, lines,
      {Operation::minimum, {key}, select_index(unmasked(score).second, extent_of(key), key)});

  const Expr within = plan::fresh_variable(attention.scoring_tiles.rows);
  const Expr tile = plan::fresh_variable(ceiling_divide(extent_of(row), extent_of(within)));
  const auto over_tile = [&](Operation operation, const Scalar& value) {
    return reducer
        .add(list, with(batches, tile), {operation, {within}, in_part(value, row, tile, within)})
        ->buffer;
  };
  found.end = over_tile(Operation::maximum, visible);
  found.first = over_tile(Operation::minimum, plain);
  return found_.emplace_back(std::move(found));
}

plan::Condition where_skipping_pays(const FusedAttention& attention) {
  const Product& scoring = attention.scoring;
  const Scalar& score = attention.score;
  const Tiling& tiling = attention.scoring_tiles;
  if (scoring.rows.size() != 1 || scoring.columns.size() != 1 ||
      attention.mixing.depths.size() != 1)
    return {0};
  // A bias for each head seldom hides anything, and takes as long to examine as to use.
  const size_t batches = variables_in(score, scoring.batches).size();
  const bool is_likely = depends_on(score, scoring.rows[0]) &&
                         depends_on(score, scoring.columns[0]) && rises_with_reduced(score) &&
                         (batches < scoring.batches.size() || batches == 0);
  if (!is_likely || !attention.stages[kScores].schedule.decide("skip", true)) return {0};
  return plan::both(
      plan::split_at(count_of(scoring.columns), kFewestSkippingSteps * tiling.columns)[0],
      plan::split_at(count_of(scoring.rows), tiling.rows + 1)[0]);
}

std::vector<plan::Kernel> MaskBounds::bound(plan::Kernel& kernel, const FusedAttention& attention) {
  const Product& scoring = attention.scoring;
  const Product& mixing = attention.mixing;
  const Scalar& score = attention.score;
  const Tiling& tiling = attention.scoring_tiles;
  const Expr& row = scoring.rows[0];
  const Expr& key = scoring.columns[0];
  const Expr keys = extent_of(key);
  const std::vector<Expr> batches = variables_in(score, scoring.batches);
  std::vector<plan::Kernel> kernels;
  const Found found = examine(attention, batches, kernel.condition.holds, kernels);
  // A NaN or an infinity counts even with no weight, and a large enough product outweighs any mask.
  const Reducer reducer{plan_, attention.stages[kScores], plan::Storage::workspace};
  const Expr tile = plan::fresh_variable(ceiling_divide(extent_of(row), tiling.rows));
  const Expr part = plan::fresh_variable(ceiling_divide(keys, kLinesInCheck));
  const auto is_below = [&](const Scalar& operand, const Expr& line, const Expr& piece,
                            int64_t length, const std::vector<Expr>& others, double limit) {
    return reducer.is_below(kernels, operand, scoring.batches, line, piece, length, others, limit);
  };
  const double limit = std::sqrt(largest_product(score) / 2 /
                                 static_cast<double>(estimate(count_of(scoring.depths))));
  Scalar is_tame = is_below(scoring.left, row, tile, tiling.rows, scoring.depths, limit);
  is_tame = plan::apply(
      Operation::bitwise_and,
      {is_tame, is_below(scoring.right, key, part, kLinesInCheck, scoring.depths, limit)});
  is_tame = plan::apply(Operation::bitwise_and,
                        {is_tame, is_below(mixing.right, mixing.depths[0], part, kLinesInCheck,
                                           mixing.columns, HUGE_VAL)});
  const Expr place = position_of(with(batches, tile));
  const Scalar ends = reducer.add(
      kernels, with(scoring.batches, tile),
      {Operation::maximum,
       {part},
       plan::apply(Operation::select, {is_tame, plan::make_load(kIndex, found.end, {place}),
                                       plan::make_index(keys)})});

  const auto before = [&](const Scalar& table) {
    return Guard{bound_in(table, tile, row, tiling.rows, keys, plan_) - 1 - key};
  };
  kernel.stages[kScores].stores[0].value =
      plan::make_choice(before(ends),
                        plan::make_choice(before(plan::make_load(kIndex, found.first, {place})),
                                          unmasked(score).first, score),
                        plan::make_number(score->type, -HUGE_VAL));
  kernel.computed_percent = visible_percent(attention, plan_);
  kernel.reason += "; blocks that the mask hides are skipped";
  return kernels;
}

const MaskBounds::Found* MaskBounds::find(const Found& wanted) const {
  const auto found = std::ranges::find_if(found_, [&](const Found& earlier) {
    return earlier.sizes == wanted.sizes && are_equal(earlier.score, wanted.score);
  });
  return found == found_.end() ? nullptr : &*found;
}

void MaskBounds::forget_what_changes(const plan::Kernel& kernel) {
  std::erase_if(found_, [&](const Found& found) {
    const std::set<plan::BufferId> read = reads_of(plan::Stage{.stores = {{-1, {}, found.score}}});
    return std::ranges::any_of(kernel.stages, [&](const plan::Stage& stage) {
      return std::ranges::any_of(
          stage.stores, [&](const plan::Store& store) { return read.contains(store.buffer); });
    });
  });
}

void read_bounds(FusedAttention& attention, const plan::Plan& plan) {
  const Scalar& stored = attention.stages[kScores].stores[0].value;
  const std::vector<Expr>& keys = attention.scoring.columns;
  attention.end = attention.plain_end = count_of(keys);
  attention.score = attention.plain_score = stored;
  const auto end_of = [&](const Scalar& node) -> std::optional<Expr> {
    if (node->kind != ScalarKind::choice || node->indices.size() != 1) return std::nullopt;
    const Expr end = node->indices[0] + 1 + position_of(keys);
    return is_bound(end, plan) ? std::optional(end) : std::nullopt;
  };
  const auto end = end_of(stored);
  const auto plain_end = end ? end_of(stored->operands[0]) : std::nullopt;
  if (!plain_end) return;
  attention.end = *end;
  attention.plain_end = *plain_end;
  attention.plain_score = stored->operands[0]->operands[0];
  attention.score = stored->operands[0]->operands[1];
}

}  // namespace sessile::gpu
