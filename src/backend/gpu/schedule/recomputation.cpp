#include "backend/gpu/schedule/recomputation.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "backend/gpu/schedule/key_tables.h"
#include "backend/gpu/schedule/staging.h"

namespace sessile::gpu {
namespace {

using plan::Scalar;
using plan::ScalarKind;

constexpr ElementType kType = ElementType::float32;
constexpr int kStages = 2;
/// More sums than this in a thread leave too few registers for the weights.
constexpr int kMostSums = 96;

// clang-format off
constexpr KeyTiles kCandidates[] = {
    {Unit::warp, 64, 16, 64}, {Unit::warp, 64, 16, 32}, {Unit::warp, 64, 16, 16},
    {Unit::warp, 32, 16, 16},
    {Unit::scalar, 64, 4, 32}, {Unit::scalar, 64, 4, 16}, {Unit::scalar, 32, 2, 32},
    {Unit::scalar, 32, 2, 16}, {Unit::scalar, 16, 1, 16}, {Unit::scalar, 16, 1, 8},
    {Unit::scalar, 8, 1, 8}, {Unit::scalar, 4, 1, 8},
};
// clang-format on

int padded(const std::vector<Expr>& variables) {
  return static_cast<int>(std::bit_ceil(std::max<uint64_t>(estimate(count_of(variables)), 16)));
}

int64_t shared_bytes(const Recomputation& found) {
  const int rows = found.tile_rows();
  const int keys = found.tile_keys();
  const Unit unit = found.tilings[0].unit;
  int64_t bytes = 0;
  for (size_t number = 0; number < found.products.size(); ++number) {
    const ElementType type = found.products[number].left->type;
    const int depth = found.tilings[number].depth;
    bytes += most_tile_bytes(type, rows, depth, unit) +
             kStages * most_tile_bytes(type, keys, depth, unit);
  }
  if (!found.mixing) return bytes;
  const ElementType type = found.mixing->left->type;
  const int columns = found.mixing_tiles.columns;
  const Unit mixer = found.mixing_tiles.unit;
  if (!found.holder) bytes += kStages * most_tile_bytes(type, columns, keys, mixer);
  if (mixer == Unit::scalar) bytes += most_tile_bytes(type, rows, keys, mixer);
  return std::max(bytes, int64_t{rows} * (columns + kSumPadding) * size_of(kType));
}

std::optional<size_t> holder_of(const Recomputation& found, bool uses_warps) {
  // Tiles of TF32 have other pitches as the two kinds of operand.
  if (!found.mixing || (uses_warps && !is_narrow_float(found.mixing->right->type)))
    return std::nullopt;
  const Product& mixing = *found.mixing;
  for (size_t number = 0; number < found.products.size(); ++number) {
    const Product& product = found.products[number];
    if (count_of(product.depths) == count_of(mixing.columns) &&
        are_equal(substitute(product.right, digits_of(product.depths, position_of(mixing.columns))),
                  mixing.right))
      return number;
  }
  return std::nullopt;
}

/// Takes the largest tiles that fit.
bool choose_tilings(Recomputation& found, const Target& target) {
  const auto suits = [&](const Product& product) { return suits_tensor_cores(product, target); };
  const bool uses_warps = std::ranges::all_of(found.products, suits);
  const bool mixes_in_warps = uses_warps && found.mixing && suits(*found.mixing);
  found.holder = holder_of(found, uses_warps);
  const int across = uses_warps ? 1 : kRowThreads;
  const int columns = found.mixing ? padded(found.mixing->columns) : 0;
  // One block alone on a processor would leave it waiting at every barrier.
  for (int resident = target.has_asynchronous_copies() ? 2 : 1; resident > 0; --resident) {
    for (const auto [unit, rows, part_rows, keys] : kCandidates) {
      if ((unit == Unit::warp) != uses_warps) continue;
      found.tilings.clear();
      for (const Product& product : found.products) {
        found.tilings.push_back(
            {unit, rows, keys, part_rows, keys / across, padded(product.depths), kStages});
        found.tilings.back().ignores_layouts = found.products.size() > 1;
      }
      const int held_rows = rows * kRowThreads / found.tilings[0].threads();
      found.mixing_tiles = mixes_in_warps
                               ? Tiling{unit, rows, columns, part_rows, columns, keys, kStages}
                               : Tiling{Unit::scalar,          rows, columns, held_rows,
                                        columns / kRowThreads, keys, kStages};
      const int64_t sums = rows * (std::ssize(found.products) * keys + columns);
      if (sums <= int64_t{kMostSums} * found.tilings[0].threads() &&
          resident * shared_bytes(found) <= target.shared_bytes)
        return true;
    }
  }
  return false;
}

/// Takes the guards that `MaskBounds` puts around the weights.
void read_bounds(Recomputation& found, const plan::Plan& plan) {
  found.end = extent_of(found.key());
  const Scalar outer = found.weights;
  const auto is_guarded = [](const Scalar& node) {
    return node->kind == ScalarKind::choice && node->indices.size() == 1;
  };
  if (!is_guarded(outer) || !is_bound(outer->indices[0] + 1 + found.key(), plan)) return;
  const Scalar& inner = outer->operands[0];
  if (!is_guarded(inner) || !is_bound(found.key() - inner->indices[0], plan)) return;
  found.end = outer->indices[0] + 1 + found.key();
  found.begin = found.key() - inner->indices[0];
  found.weights = inner->operands[0];
}

bool uses_products(const Scalar& value) {
  return std::ranges::any_of(plan::loads_of({value}),
                             [](const Scalar& load) { return load->buffer < 0; });
}

Scalar both(const Scalar& first, const Scalar& second) {
  return second ? plan::apply(Operation::bitwise_and, {first, second}) : first;
}

}  // namespace

std::optional<Recomputation> as_recomputation(const plan::Kernel& kernel, const plan::Plan& plan,
                                              const Target& target) {
  if (!kernel.recomputes) return std::nullopt;
  const std::vector<Expr> batches(kernel.shared.begin(), kernel.shared.end() - 1);
  const std::vector<Expr> rows{kernel.shared.back()};
  const auto count = static_cast<int>(kernel.stages.size()) - 2;
  Recomputation found{.last = kernel.stages.back()};
  std::map<plan::BufferId, Scalar> results;
  for (int number = 0; number < count; ++number) {
    const plan::Stage& stage = kernel.stages[number];
    const auto [left, right] = *factors_of(stage);
    found.products.push_back(
        {{left, right, batches, rows, stage.variables}, stage.reduction->variables});
    narrow_operands(found.products.back());
    results[stage.stores[0].buffer] = plan::make_load(kType, -1 - number, {0});
  }
  found.weights =
      plan::rewrite({kernel.stages[count].stores[0].value}, {}, [&](const Scalar& node) {
        return node->kind == ScalarKind::load && results.contains(node->buffer)
                   ? results[node->buffer]
                   : node;
      })[0];
  if (const auto factors = factors_of(found.last)) {
    found.mixing = {{(*factors)[0], (*factors)[1], batches, rows, found.last.variables},
                    found.last.reduction->variables};
    narrow_operands(*found.mixing);
  }
  if (!choose_tilings(found, target)) return std::nullopt;
  read_bounds(found, plan);
  return found;
}

Scalar where_weights_count(const Scalar& weights) {
  const std::vector<Scalar>& operands = weights->operands;
  const auto is_zero = [](const Scalar& node) {
    return node->kind == ScalarKind::literal && node->literal.as_double() == 0;
  };
  const auto is_factor = [](const Scalar& node) {
    return node->kind == ScalarKind::literal && std::isfinite(node->literal.as_double());
  };
  const auto truth = [](int value) {
    return plan::make_literal({ElementType::boolean, value != 0});
  };
  if (is(weights, Operation::cast)) return where_weights_count(operands[0]);
  if (is(weights, Operation::multiply) && (is_factor(operands[0]) || is_factor(operands[1])))
    return where_weights_count(operands[is_factor(operands[0]) ? 1 : 0]);
  if (is(weights, Operation::divide) && is_factor(operands[1]) && !is_zero(operands[1]))
    return where_weights_count(operands[0]);
  if (weights->kind == ScalarKind::choice && is_zero(operands[1])) {
    const Scalar inside = where_weights_count(operands[0]);
    return plan::make_choice(weights->indices, inside ? inside : truth(1), truth(0));
  }
  if (!is(weights, Operation::select) || uses_products(operands[0])) return nullptr;
  if (is_zero(operands[2])) return both(operands[0], where_weights_count(operands[1]));
  if (!is_zero(operands[1])) return nullptr;
  return both(plan::apply(Operation::bitwise_not, {operands[0]}), where_weights_count(operands[2]));
}

}  // namespace sessile::gpu
