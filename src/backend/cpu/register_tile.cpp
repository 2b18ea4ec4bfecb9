// Which stages become register tiles, and the shape of the tile.

#include <algorithm>

#include "backend/cpu/codegen/instruction_set.h"
#include "backend/cpu/left_operand.h"
#include "backend/cpu/product.h"
#include "backend/cpu/tiling.h"
#include "plan/analysis/access.h"

namespace sessile::cpu {
namespace {

using plan::Scalar;
using plan::ScalarKind;

/// Each row needs a general register for its pointer.
constexpr int kMostRows = 12;
constexpr int kMostVectors = 6;

/// Cycles for one step of the reduction, on a core with two multiply-add and two load units.
double step_cycles(const RegisterTile& tile) {
  constexpr double kLatency = 4;
  constexpr double kCyclesPerVectorFromLevel2 = 2.5;
  const double loads = tile.rows + tile.vectors;
  return std::max({tile.rows * tile.vectors / 2.0, loads / 2, kLatency,
                   tile.vectors * kCyclesPerVectorFromLevel2}) +
         (0.06 * loads) + 0.2;
}

/// For an open size, what is left over is half a tile on average.
double count_tiles(const Expr& extent, int64_t tile) {
  if (const auto size = ceiling_divide(extent, tile).constant()) return static_cast<double>(*size);
  return (static_cast<double>(2 * estimate(extent)) / static_cast<double>(tile)) + 0.5;
}

RegisterTile best_tile(const Expr& rows, const Expr& columns, int lanes,
                       const plan::Schedule& schedule, const CpuTarget& target) {
  std::optional<RegisterTile> best;
  const auto cycles = [&](const RegisterTile& tile) {
    return count_tiles(rows, tile.rows) * count_tiles(columns, tile.columns()) * step_cycles(tile);
  };
  for (int vectors = 1; vectors <= kMostVectors; ++vectors) {
    const RegisterTile tile = with_rows({1, vectors, lanes}, rows, {}, target);
    if (!best || cycles(tile) < cycles(*best)) best = tile;
  }
  const int64_t most =
      std::min<int64_t>(kMostVectors, ceiling_divide(columns, lanes).interval().upper);
  const int64_t vectors =
      schedule.choose("tile_vectors", best.value_or(RegisterTile()).vectors, 1, most);
  return with_rows({1, static_cast<int>(vectors), lanes}, rows, schedule, target);
}

int elements_per_step(const plan::Contraction& contraction, const Expr& inner,
                      const plan::Plan& plan, const CpuTarget& target) {
  if (contraction.right->type != ElementType::int32 ||
      !is_known_before_running(contraction.right, plan)) {
    return 1;
  }
  const Scalar& left = plan::without_widening(contraction.left);
  const ElementType right = plan::without_widening(contraction.right)->type;
  const bool has_pairs = left->type == ElementType::int16 &&
                         (right == ElementType::int16 || right == ElementType::int8);
  const bool has_bytes = left->type == ElementType::uint8 && right == ElementType::int8 &&
                         InstructionSet(target).has_byte_products;
  const int count = size_of(ElementType::int32) / size_of(left->type);
  return (has_pairs || has_bytes) && is_made_of_words(left, inner, count) ? count : 1;
}

/// Columns that would break up long runs of stores, as the images of a batch do, count as batches.
void keep_columns_contiguous(plan::Contraction& contraction, const plan::Stage& stage) {
  constexpr int64_t kFewestColumns = 96;
  std::vector<Expr>& columns = contraction.columns;
  const std::vector<Expr> inner = flattenable_suffix({&stage, 1}, columns);
  if (plan::typical_count(inner) < kFewestColumns) return;
  contraction.batches.insert(contraction.batches.end(), columns.begin(),
                             columns.end() - std::ssize(inner));
  columns = inner;
}

void decide_packing(Product& product, const plan::Kernel& kernel, const plan::Stage& stage,
                    bool is_direct, const plan::Plan& plan, const CpuTarget& target) {
  constexpr int64_t kFewRows = 32;
  const int64_t most_rows = kernel.shared.empty() ? kMostRowsBesidePanel : kMostRowsBesidePanel / 2;
  const Scalar& right = product.contraction.right;
  const Scalar& stored = plan::without_widening(right);
  if (stored->kind == ScalarKind::load && plan.buffers[stored->buffer].is_padded) return;
  if (stage.is_fallback && is_direct) return;
  const bool is_fixed = is_known_before_running(right, plan);
  // Rows of a panel that lie far apart crowd into a few sets of the cache.
  const bool is_spread =
      is_direct && estimate(product.rows) > kFewRows &&
      plan::typical_stride(right->indices[0], stage.reduction->variables.back()) >
          product.tile.columns() &&
      estimate(product.depth) * product.tile.columns() * size_of(right->type) >
          2 * target.level1_bytes;
  product.needs_packing = is_fixed || !is_direct || stage.schedule.decide("packed", is_spread);
  // Open rows may be few, and if they are many, a task has enough of them to repay its own copy.
  product.packs_in_task =
      product.needs_packing && !is_fixed &&
      stage.schedule.decide("packed_in_task", product.rows.constant().value_or(0) <= most_rows);
}

}  // namespace

RegisterTile with_rows(RegisterTile tile, const Expr& rows, const plan::Schedule& schedule,
                       const CpuTarget& target) {
  const int most =
      std::clamp((target.vector_registers - tile.vectors - 1) / tile.vectors, 1, kMostRows);
  const auto cycles = [&](const RegisterTile& of) {
    return count_tiles(rows, of.rows) * step_cycles(of);
  };
  tile.rows = 1;
  for (RegisterTile other = tile; other.rows <= most; ++other.rows) {
    if (cycles(other) < cycles(tile)) tile = other;
  }
  tile.rows = static_cast<int>(
      schedule.choose("tile_rows", tile.rows, 1, std::min<int64_t>(most, rows.interval().upper)));
  return tile;
}

std::optional<Product> as_product(const plan::Kernel& kernel, const plan::Stage& stage,
                                  const plan::Plan& plan, const CpuTarget& target) {
  auto contraction = plan::as_contraction(stage);
  if (!contraction || contraction->right->type == ElementType::boolean) return std::nullopt;
  if (kernel.stages.size() == 1) keep_columns_contiguous(*contraction, stage);
  const Scalar& right = contraction->right;
  Product product{*contraction,
                  {},
                  element_count(extents_of(contraction->rows)),
                  element_count(extents_of(contraction->columns)),
                  element_count(extents_of(stage.reduction->variables))};
  for (const Expr& variable : kernel.shared) {
    if (!depends_on(right, variable)) product.rows = product.rows * extent_of(variable);
  }
  if (product.depth == 0) return std::nullopt;
  constexpr int64_t kRowsThatRepayPacking = 8;
  const bool is_direct = right->kind == ScalarKind::load && contraction->columns.size() == 1 &&
                         stride_of(right->indices[0], stage.variables.back()) == 1;
  if (!is_direct) {
    std::vector<Expr> variables = all_variables(stage);
    std::ranges::copy(outer_variables(kernel, stage), std::back_inserter(variables));
    if (plan::typical_count(plan::variables_in(right, variables)) > 2 * source_size(right, plan))
      return std::nullopt;
    if (!is_known_before_running(right, plan) && estimate(product.rows) < kRowsThatRepayPacking)
      return std::nullopt;
  }
  const int lanes = target.vector_bytes / std::max(size_of(right->type), 4);
  product.tile =
      best_tile(product.rows, product.columns,
                narrowed(lanes, plan::fresh_variable(product.columns)), stage.schedule, target);
  decide_packing(product, kernel, stage, is_direct, plan, target);
  product.elements_per_step =
      elements_per_step(*contraction, stage.reduction->variables.back(), plan, target);
  return product;
}

}  // namespace sessile::cpu
