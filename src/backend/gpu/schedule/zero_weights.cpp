// Bounds for the keys of a recomputation.

#include <cmath>

#include "backend/gpu/schedule/key_tables.h"
#include "backend/gpu/schedule/masks.h"
#include "plan/analysis/access.h"
#include "plan/analysis/known_values.h"

namespace sessile::gpu {
namespace {

using plan::Scalar;

constexpr ElementType kIndex = ElementType::int64;

/// For reports. It takes a block for hidden if its corners are.
int visible_percent(const Recomputation& found, const Scalar& counts, const plan::Plan& plan) {
  constexpr int64_t kSamples = 16;
  const auto rows = extent_of(found.row()).constant();
  const auto keys = extent_of(found.key()).constant();
  if (!rows || !keys) return 100;
  const auto ends = [](int64_t sample, int64_t extent, int64_t tile) {
    const int64_t first = (2 * sample + 1) * extent / (2 * kSamples) / tile * tile;
    return std::array{first, std::min(first + tile, extent) - 1};
  };
  int64_t visible = 0;
  for (int64_t sample = 0; sample < kSamples * kSamples; ++sample) {
    bool is_hidden = true;
    for (const int64_t row : ends(sample / kSamples, *rows, found.tile_rows())) {
      for (const int64_t key : ends(sample % kSamples, *keys, found.tile_keys())) {
        const auto value = known_value(
            substitute(counts, {{number_of(found.row()), row}, {number_of(found.key()), key}}),
            plan);
        is_hidden = is_hidden && value && value->bits == 0;
      }
    }
    visible += is_hidden ? 0 : 1;
  }
  return static_cast<int>(100 * visible / (kSamples * kSamples));
}

}  // namespace

MaskBounds::Found MaskBounds::examine(const Recomputation& recomputation, const Scalar& counts,
                                      const Expr& runs, std::vector<plan::Kernel>& kernels) {
  const Expr& row = recomputation.row();
  const Expr& key = recomputation.key();
  const std::vector<Expr> batches = variables_in(counts, recomputation.batches());
  const std::vector<Expr> all = with(with(batches, row), key);
  Found found{by_position(counts, all), extents_of(all)};
  found.sizes.insert(found.sizes.end(), {recomputation.tile_rows(), runs});
  if (const Found* earlier = find(found)) return *earlier;

  const bool is_fixed = count_of(all).constant() && is_known_before_running(counts, plan_);
  const Reducer reducer{plan_, recomputation.last,
                        is_fixed ? plan::Storage::prepared : plan::Storage::workspace};
  std::vector<plan::Kernel>& list = is_fixed ? plan_.preparation : kernels;
  const Expr within = plan::fresh_variable(recomputation.tile_rows());
  const Expr tile = plan::fresh_variable(ceiling_divide(extent_of(row), extent_of(within)));
  const auto over_tile = [&](Operation operation, const Expr& inside, const Expr& outside) {
    const Scalar of_row = reducer.add(list, with(batches, row),
                                      {operation, {key}, select_index(counts, inside, outside)});
    return reducer
        .add(list, with(batches, tile), {operation, {within}, in_part(of_row, row, tile, within)})
        ->buffer;
  };
  found.end = over_tile(Operation::maximum, key + 1, 0);
  found.first = over_tile(Operation::minimum, key, extent_of(key));
  return found_.emplace_back(std::move(found));
}

std::vector<plan::Kernel> MaskBounds::bound(plan::Kernel& kernel,
                                            const Recomputation& recomputation) {
  const Expr& row = recomputation.row();
  const Expr& key = recomputation.key();
  const Expr keys = extent_of(key);
  const Scalar counts = recomputation.mixing ? where_weights_count(recomputation.weights) : nullptr;
  if (!counts || !depends_on(counts, key) ||
      is_nonnegative(kFewestSkippingSteps * recomputation.tile_keys() - 1 - keys) ||
      !kernel.stages[0].schedule.decide("skip", depends_on(counts, row)))
    return {};
  std::vector<plan::Kernel> kernels;
  const Found found = examine(recomputation, counts, kernel.condition.holds, kernels);

  // A value that is not finite counts even with no weight.
  const Reducer reducer{plan_, recomputation.last, plan::Storage::workspace};
  const Product& mixing = *recomputation.mixing;
  const Expr part = plan::fresh_variable(ceiling_divide(keys, kLinesInCheck));
  const Scalar is_finite = reducer.is_below(kernels, mixing.right, mixing.batches, key, part,
                                            kLinesInCheck, mixing.columns, HUGE_VAL);
  const Expr tile = plan::fresh_variable(ceiling_divide(extent_of(row), recomputation.tile_rows()));
  const Expr place = position_of(with(variables_in(counts, mixing.batches), tile));
  const auto bound = [&](Operation operation, plan::BufferId table, const Expr& widest) {
    const Scalar term =
        plan::apply(Operation::select,
                    {is_finite, plan::make_load(kIndex, table, {place}), plan::make_index(widest)});
    const Scalar bounds =
        reducer.add(kernels, with(mixing.batches, tile), {operation, {part}, term});
    // Without keys, the reduction gives the largest or the smallest integer.
    Scalar& stored = kernels.back().stages[0].stores[0].value;
    stored = plan::apply(
        Operation::minimum,
        {plan::apply(Operation::maximum, {stored, plan::make_index(0)}), plan::make_index(keys)});
    return bound_in(bounds, tile, row, recomputation.tile_rows(), keys, plan_);
  };
  const Expr begin = bound(Operation::minimum, found.first, 0);
  const Expr end = bound(Operation::maximum, found.end, keys);
  Scalar& weights = kernel.stages[recomputation.products.size()].stores[0].value;
  const Scalar zero = plan::make_number(weights->type, 0);
  weights =
      plan::make_choice({end - 1 - key}, plan::make_choice({key - begin}, weights, zero), zero);
  kernel.computed_percent = visible_percent(recomputation, counts, plan_);
  kernel.reason += "; blocks that the mask hides are skipped";
  return kernels;
}

}  // namespace sessile::gpu
