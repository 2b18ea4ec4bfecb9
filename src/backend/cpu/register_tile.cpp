// Which stages become register tiles, and the shape of the tile.

#include <algorithm>

#include "backend/cpu/codegen/dot_products.h"
#include "backend/cpu/left_operand.h"
#include "backend/cpu/product.h"
#include "backend/cpu/tiling.h"
#include "plan/analysis/access.h"
#include "plan/analysis/encoded.h"

namespace sessile::cpu {
namespace {

using plan::Scalar;
using plan::ScalarKind;

int elements_per_step(const Product& product, const Expr& inner, const plan::Plan& plan,
                      const CpuTarget& target) {
  const plan::Contraction& contraction = product.contraction;
  const ElementType sum = contraction.right->type;
  const Scalar& left = plan::without_widening(contraction.left);
  const ElementType right = plan::without_widening(contraction.right)->type;
  // Weights of one byte are widened to pairs, for which any target has a way.
  const bool has_pairs = sum == ElementType::int32 && left->type == ElementType::int16 &&
                         (right == ElementType::int16 || right == ElementType::int8);
  const bool has_instruction =
      size_of(sum) == 4 && size_of(left->type) == size_of(right) &&
      (is_integer(sum) ? right == ElementType::int8 : product.tile.lanes >= 4) &&
      find_dot_product(target.features, sum, left->type, right) != nullptr;
  if (!(has_pairs || has_instruction) || !is_known_before_running(contraction.right, plan))
    return 1;
  const int count = size_of(sum) / size_of(left->type);
  return is_made_of_words(left, inner, count) ? count : 1;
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

/// An operand that lies in panels has settled the tile's width.
RegisterTile choose_tile(const Product& product, const plan::Stage& stage, const plan::Plan& plan,
                         const CpuTarget& target) {
  const Scalar& right = product.contraction.right;
  const Scalar& stored = plan::without_widening(right);
  const int64_t width =
      stored->kind == ScalarKind::load ? plan.buffers[stored->buffer].panel_width : 0;
  const int widest = target.vector_bytes / std::max(size_of(right->type), 4);
  const int lanes = narrowed(widest, plan::fresh_variable(width != 0 ? width : product.columns));
  const plan::Hardware hardware = hardware_of(target);
  constexpr int64_t kUsualRows = 240;
  const bool is_shared = plan.shares_weights && stage.reduction->variables.size() == 1 &&
                         is_known_before_running(right, plan);
  RegisterTile tile = width == 0 ? best_tile(is_shared ? kUsualRows : product.rows, product.columns,
                                             product.depth, lanes, stage.schedule, hardware)
                                 : RegisterTile{1, static_cast<int>(width / lanes), lanes};
  constexpr int64_t kShallowDepth = 32;
  tile.is_shallow = product.depth.interval().upper <= kShallowDepth && tile.vectors == 2;
  if (width == 0 && !tile.is_shallow && !is_shared) return tile;
  return with_rows(tile, product.rows, stage.schedule, hardware);
}

Product with_encoding(Product product, const plan::Encoded& encoded, const plan::Kernel& kernel,
                      const plan::Stage& stage, const plan::Plan& plan, const CpuTarget& target) {
  const plan::Hardware hardware = hardware_of(target);
  product.is_encoded = true;
  product.multiplies_codes = plan::as_rounded(product.contraction.left, plan).has_value();
  product.tile =
      with_rows({1, static_cast<int>(encoded.panel_width / hardware.lanes), hardware.lanes},
                product.rows, stage.schedule, hardware);
  // Words, codes and a mask take the other half of the registers.
  if (product.multiplies_codes)
    product.tile.rows = std::min(product.tile.rows, hardware.registers / 2 / product.tile.vectors);
  product.needs_packing = product.packs_in_task =
      !product.multiplies_codes && kernel.most_rows != 1;
  return product;
}

void decide_packing(Product& product, const plan::Kernel& kernel, const plan::Stage& stage,
                    bool is_direct, const plan::Plan& plan, const CpuTarget& target) {
  constexpr int64_t kFewRows = 32;
  const int64_t most_rows = kernel.shared.empty() ? kMostRowsBesidePanel : kMostRowsBesidePanel / 2;
  const Scalar& right = product.contraction.right;
  const Scalar& stored = plan::without_widening(right);
  if (stored->kind == ScalarKind::load && plan.buffers[stored->buffer].panel_width != 0) return;
  if (stage.is_fallback && is_direct) return;
  const bool is_fixed = is_known_before_running(right, plan);
  // Rows of a panel that lie far apart crowd into a few sets of the cache.
  const int64_t stride =
      is_direct ? plan::typical_stride(right->indices[0], stage.reduction->variables.back()) : 0;
  const int64_t panel_bytes =
      estimate(product.depth) * product.tile.columns() * size_of(right->type);
  const bool crowds =
      estimate(product.rows) >= 3 * kFewRows &&
      estimate(product.depth) * stride * size_of(right->type) > 4 * target.level1_bytes &&
      stride * size_of(right->type) % 512 == 0;
  const bool is_spread = estimate(product.rows) > kFewRows && stride > product.tile.columns() &&
                         (crowds || panel_bytes > 2 * target.level1_bytes);
  product.needs_packing = is_fixed || !is_direct || stage.schedule.decide("packed", is_spread);
  // Open rows may be few, and if they are many, a task has enough of them to repay its own copy.
  product.packs_in_task =
      product.needs_packing && !is_fixed &&
      stage.schedule.decide("packed_in_task", product.rows.constant().value_or(0) <= most_rows);
}

}  // namespace

std::optional<Product> as_product(const plan::Kernel& kernel, const plan::Stage& stage,
                                  const plan::Plan& plan, const CpuTarget& target) {
  auto contraction = plan::as_contraction(stage);
  if (!contraction || contraction->right->type == ElementType::boolean) return std::nullopt;
  if (kernel.stages.size() == 1 && !plan::as_encoded(contraction->right, plan))
    keep_columns_contiguous(*contraction, stage);
  const Scalar& right = contraction->right;
  Product product{*contraction,
                  {},
                  element_count(extents_of(contraction->rows)),
                  element_count(extents_of(contraction->columns)),
                  element_count(extents_of(stage.reduction->variables))};
  for (const Expr& variable : kernel.shared) {
    if (!varies_with(right, variable, plan)) product.rows = product.rows * extent_of(variable);
  }
  if (kernel.most_rows != 0) product.rows = minimum(product.rows, kernel.most_rows);
  if (product.depth == 0) return std::nullopt;
  if (const auto encoded = plan::as_encoded(right, plan))
    return with_encoding(product, *encoded, kernel, stage, plan, target);
  const bool is_direct = right->kind == ScalarKind::load && contraction->columns.size() == 1 &&
                         stride_of(right->indices[0], stage.variables.back()) == 1;
  if (!is_direct) {
    std::vector<Expr> variables = all_variables(stage);
    std::ranges::copy(outer_variables(kernel, stage), std::back_inserter(variables));
    // A stream's blocks may outnumber the keys of a typical size, at which it does not run.
    if (kernel.stream.block.constant() &&
        plan::typical_count(plan::variables_in(right, variables)) > 2 * source_size(right, plan))
      return std::nullopt;
    if (!is_known_before_running(right, plan) && estimate(product.rows) < kRowsThatRepayPacking)
      return std::nullopt;
  }
  product.tile = choose_tile(product, stage, plan, target);
  decide_packing(product, kernel, stage, is_direct, plan, target);
  product.elements_per_step =
      elements_per_step(product, stage.reduction->variables.back(), plan, target);
  return product;
}

}  // namespace sessile::cpu
