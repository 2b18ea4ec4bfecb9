#include "backend/gpu/schedule/product.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "backend/gpu/schedule/accesses.h"
#include "backend/gpu/schedule/group_tiles.h"
#include "backend/gpu/schedule/hardware.h"
#include "base/error.h"
#include "plan/cost/model.h"

namespace sessile::gpu {
namespace {

using plan::Scalar;
using plan::ScalarKind;

/// The same value in a narrower type, if it is only ever widened from one.
Scalar narrowed(const Scalar& value, ElementType type) {
  if (value->kind == ScalarKind::operation && value->operation == Operation::cast) {
    return value->operands[0]->type == type ? value->operands[0] : nullptr;
  }
  if (value->kind == ScalarKind::literal) {
    const Literal narrow = Literal::from_double(type, value->literal.as_double());
    return narrow.as_double() == value->literal.as_double() ? plan::make_literal(narrow) : nullptr;
  }
  if (value->kind != ScalarKind::choice) return nullptr;
  const Scalar inside = narrowed(value->operands[0], type);
  const Scalar outside = narrowed(value->operands[1], type);
  return inside && outside ? plan::make_choice(value->indices, inside, outside) : nullptr;
}

struct Candidate {
  Tiling tiling;
  /// Multiply-adds of one processor in a cycle, when operands arrive in time.
  double rate = 0;
};

/// Warps' depths and rates below are for instructions with so many terms.
constexpr int kTermsOfCandidates = 16;

// clang-format off
constexpr Candidate kCandidates[] = {
    {{Unit::warp, 128, 128, 64, 32, 64, 3}, 1000},
    {{Unit::warp, 128, 64, 32, 32, 64, 3}, 900},
    {{Unit::warp, 64, 64, 32, 32, 64, 4}, 850},
    {{Unit::warp, 128, 32, 32, 32, 64, 4}, 800},
    {{Unit::warp, 128, 16, 32, 16, 64, 4}, 600},
    {{Unit::warp, 32, 64, 32, 16, 64, 6}, 600},
    {{Unit::warp, 16, 64, 16, 16, 64, 6}, 500},
    {{Unit::scalar, 128, 64, 8, 8, 16, 3}, 96},
    {{Unit::scalar, 64, 64, 8, 4, 16, 4}, 84},
    {{Unit::scalar, 128, 32, 8, 4, 16, 4}, 82},
    {{Unit::scalar, 32, 64, 4, 4, 32, 4}, 66},
    {{Unit::scalar, 128, 16, 4, 4, 16, 4}, 64},
    {{Unit::scalar, 32, 32, 2, 4, 32, 4}, 44},
    {{Unit::scalar, 16, 64, 2, 4, 32, 4}, 44},
    {{Unit::scalar, 4, 128, 1, 4, 32, 3}, 24},
};
// clang-format on

plan::CostModel cost_model_for(const Target& target) {
  return {hardware_of(target), plan::Sizes({plan::Sizes::Sample()}), 0};
}

using Sizes = ProductSizes;

Sizes sizes_of(const Product& product) {
  const auto size = [](const std::vector<Expr>& variables) {
    return static_cast<double>(std::max<int64_t>(estimate(count_of(variables)), 1));
  };
  return {size(product.batches),
          product.usual_rows != 0 ? static_cast<double>(product.usual_rows) : size(product.rows),
          size(product.columns), size(product.depths)};
}

/// An upper bound, whichever way the operands lie.
int64_t shared_bytes(const Tiling& tiling, const Product& product) {
  const int64_t width = size_of(product.left->type);
  const int64_t lines = tiling.rows + tiling.columns;
  const int64_t vectors = is_narrow_float(product.left->type)      ? 0
                          : tiling.unit == Unit::warp && width > 1 ? 2
                                                                   : 1;
  const int64_t padding = vectors * (lines + 2 * int64_t{tiling.depth}) * kVectorBytes;
  return std::max(
      tiling.stages * (lines * tiling.depth * width + padding),
      int64_t{tiling.rows} * (tiling.columns + kSumPadding) * size_of(product.sum_type));
}

/// Without the depth and the stages that do not fit, or that a shallow product would leave empty.
Tiling fitted(Tiling tiling, const Product& product, double depth, const Target& target) {
  int least = 8;
  if (tiling.unit == Unit::warp) {
    const int terms = find_instruction(Unit::warp, product.left->type)->terms;
    tiling.depth = tiling.depth / kTermsOfCandidates * terms;
    least = std::max(terms, kTermsOfCandidates);
  }
  // Registers hold only one step ahead.
  if (!target.has_asynchronous_copies()) tiling.stages = 2;
  // Eight-byte elements have no other tiles to turn to.
  while (size_of(product.left->type) > 4 && tiling.depth > least &&
         shared_bytes(tiling, product) > target.shared_bytes) {
    tiling.depth /= 2;
  }
  if (!count_of(product.depths).constant()) return tiling;
  while (tiling.depth > least && tiling.depth >= 2 * depth) tiling.depth /= 2;
  const double steps = std::ceil(depth / tiling.depth);
  if (steps < tiling.stages) tiling.stages = static_cast<int>(steps);
  return tiling;
}

/// The tilings that fit, with their seconds, from the fastest down.
std::vector<std::pair<Tiling, double>> ranked(const Product& product, const Sizes& sizes,
                                              const plan::Plan& plan, const Target& target) {
  const int width = size_of(product.left->type);
  const plan::CostModel costs = cost_model_for(target);
  std::vector<std::pair<Tiling, double>> tilings = group_tilings(product, sizes, plan, target);
  for (auto [tiling, rate] : kCandidates) {
    if ((tiling.unit != Unit::scalar) != suits_tensor_cores(product, target)) continue;
    if (tiling.unit == Unit::warp) rate *= find_instruction(Unit::warp, product.left->type)->speed;
    if (width > 4 && tiling.part_rows * tiling.part_columns > 16) continue;
    tiling = fitted(tiling, product, sizes.depth, target);
    const int64_t fitting = target.shared_bytes / shared_bytes(tiling, product);
    if (fitting == 0) continue;
    // One warp for each scheduler cannot keep the ordinary units busy.
    const double lone_rate = tiling.unit == Unit::scalar ? 0.75 * rate : rate;
    tilings.emplace_back(
        tiling, costs.seconds(plan::BlockProduct{sizes.batches, sizes.rows, sizes.columns,
                                                 sizes.depth, width, tiling.rows, tiling.columns,
                                                 tiling.depth, rate, lone_rate, fitting}));
  }
  ensure(!tilings.empty(), "no tile of a product fits in shared memory");
  std::ranges::stable_sort(tilings, {}, &std::pair<Tiling, double>::second);
  return tilings;
}

Sizes in_parts(Sizes sizes, int64_t parts) {
  sizes.batches *= static_cast<double>(parts);
  sizes.depth /= static_cast<double>(parts);
  return sizes;
}

double joining_seconds(const Product& product, int64_t parts, const Target& target) {
  if (parts == 1) return 0;
  const Sizes sizes = in_parts(sizes_of(product), parts);
  const double sums = sizes.batches * sizes.rows * sizes.columns;
  const double bytes = sums * size_of(product.sum_type);
  const plan::CostModel costs = cost_model_for(target);
  return costs.launch(costs.transfer(2 * bytes, bytes), sums).mean();
}

void weigh_stores(const plan::Stage& stage, Product& product) {
  constexpr int kElementaryFunction = 10;
  product.result_bytes = 0;
  std::vector<Scalar> values;
  for (const plan::Store& store : stage.stores) {
    values.push_back(store.value);
    product.result_bytes += size_of(store.value->type);
  }
  plan::visit(values, [&](const Scalar& node) {
    if (node->kind == ScalarKind::operation)
      product.result_instructions += is_transcendental(node->operation) ? kElementaryFunction : 1;
    const auto varies = [&](const Expr& row) { return depends_on(node, row); };
    if (node->kind == ScalarKind::load && std::ranges::any_of(product.rows, varies))
      product.result_bytes += size_of(node->type);
  });
}

}  // namespace

int Tiling::threads() const {
  if (unit == Unit::group) return (groups() + 1) * kGroupThreads;
  return (rows / part_rows) * (columns / part_columns) * (unit == Unit::scalar ? 1 : kWarpSize);
}

std::optional<Product> as_product(const plan::Stage& stage, int64_t usual_rows) {
  const auto contraction = plan::as_contraction(stage);
  if (!contraction) return std::nullopt;
  Product product{*contraction, stage.reduction->variables, contraction->left->type};
  product.usual_rows = usual_rows;
  // With so little reuse, threads that read memory directly do better.
  const Sizes sizes = sizes_of(product);
  if (sizes.rows < 2 || sizes.columns < 4 || sizes.depth < 4) return std::nullopt;
  narrow_operands(product);
  put_adjacent_last(product.depths, accesses_of({product.left}));
  weigh_stores(stage, product);
  return product;
}

void narrow_operands(Product& product) {
  for (const MatrixInstruction& instruction : matrix_instructions()) {
    if (instruction.sum != product.sum_type || instruction.rounds) continue;
    const Scalar left = narrowed(product.left, instruction.operand);
    const Scalar right = narrowed(product.right, instruction.operand);
    if (!left || !right) continue;
    product.left = left;
    product.right = right;
    break;
  }
}

std::pair<Expr, Expr> flatten_stores(plan::Stage& stage, const Product& product) {
  stage.reduction.reset();
  const Expr row = plan::fresh_variable(count_of(product.rows));
  const Expr column = plan::fresh_variable(count_of(product.columns));
  Substitution values = digits_of(product.rows, row);
  values.merge(digits_of(product.columns, column));
  substitute(stage, values);
  return {row, column};
}

bool suits_tensor_cores(const Product& product, const Target& target, Unit unit) {
  const MatrixInstruction* instruction = find_instruction(target, unit, product.left->type);
  return instruction != nullptr && instruction->sum == product.sum_type;
}

Tiling choose_tiling(const Product& product, const plan::Schedule& schedule, const plan::Plan& plan,
                     const Target& target) {
  const auto tilings = ranked(product, sizes_of(product), plan, target);
  return tilings[schedule.choose("tiling", 0, 0, std::ssize(tilings) - 1)].first;
}

std::optional<ChainTilings> choose_chain_tilings(const std::vector<Product>& products,
                                                 const Target& target) {
  constexpr int kWarps = 4;
  const bool uses_warps = suits_tensor_cores(products[0], target);
  const bool is_narrow = uses_warps && is_narrow_float(products[0].left->type);
  int64_t widest = 0;
  for (const Product& product : products) {
    const auto columns = count_of(product.columns).constant();
    const bool is_alike = is_narrow ? is_narrow_float(product.left->type)
                                    : product.left->type == ElementType::float32;
    if (!columns || !is_alike || *columns % 2 != 0) return std::nullopt;
    widest = std::max(widest, *columns);
  }
  // A thread holds at most 128 sums, and with few blocks the chain would leave processors idle.
  const int rows = uses_warps && widest <= 32 ? 256 : 128;
  if (widest > (is_narrow ? 128 : 64) || 2 * sizes_of(products[0]).rows < rows * target.processors)
    return std::nullopt;
  ChainTilings tilings{{}, uses_warps && widest <= 64};
  for (const Product& product : products) {
    const Sizes sizes = sizes_of(product);
    const int columns =
        static_cast<int>(std::bit_ceil(std::max(16U, static_cast<unsigned>(sizes.columns))));
    Tiling tiling = uses_warps ? Tiling{Unit::warp, rows, columns, rows / kWarps, columns, 64, 2}
                               : Tiling{Unit::scalar,          rows, columns, columns == 16 ? 4 : 8,
                                        columns == 64 ? 8 : 4, 16,   3};
    tiling = fitted(tiling, product, sizes.depth, target);
    if (tilings.are_held && !tilings.links.empty()) tiling.depth = tilings.links.back().columns;
    tilings.links.push_back(tiling);
  }
  return tilings;
}

int64_t parts_for_product(const Product& product, const plan::Plan& plan, const Target& target) {
  constexpr int64_t kMostParts = 64;
  constexpr int64_t kMostOddParts = 9;
  const auto depth = count_of(product.depths).constant();
  if (!depth) return 1;
  const Sizes whole = sizes_of(product);
  std::pair<double, int64_t> best{ranked(product, whole, plan, target)[0].second, 1};
  for (int64_t parts = 2; parts <= std::min(kMostParts, *depth / kShortestPart); ++parts) {
    // Uneven parts need guards, which pay only if the depth allows no even ones.
    if (*depth % (parts * kPartMultiple) != 0 && *depth % (4 * kPartMultiple) == 0) continue;
    if (parts > kMostOddParts && !std::has_single_bit(static_cast<uint64_t>(parts))) continue;
    const double joining = joining_seconds(product, parts, target);
    if (joining > best.first) break;
    best = std::min(
        best, {ranked(product, in_parts(whole, parts), plan, target)[0].second + joining, parts});
  }
  return best.second;
}

double seconds_as_planned(Product product, int64_t planned_rows, const plan::Plan& plan,
                          const Target& target) {
  const Sizes actual = sizes_of(product);
  const int64_t rows = std::exchange(product.usual_rows, planned_rows);
  const int64_t parts = parts_for_product(product, plan, target);
  const Tiling planned = ranked(product, in_parts(sizes_of(product), parts), plan, target)[0].first;
  product.usual_rows = rows;
  const auto tilings = ranked(product, in_parts(actual, parts), plan, target);
  const auto found = std::ranges::find(tilings, planned, &std::pair<Tiling, double>::first);
  return found == tilings.end() ? HUGE_VAL
                                : found->second + joining_seconds(product, parts, target);
}

}  // namespace sessile::gpu
