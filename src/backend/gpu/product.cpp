#include "backend/gpu/product.h"

#include <algorithm>
#include <cmath>

#include "backend/gpu/accesses.h"

namespace sessile::gpu {
namespace {

using plan::Scalar;
using plan::ScalarKind;

/// The same value as a narrow float, if it is only ever widened from one.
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

// clang-format off
constexpr Candidate kCandidates[] = {
    {{Unit::group, 128, 256, 64, 256, 64, 4}, 3600},
    {{Unit::group, 128, 128, 64, 128, 64, 4}, 3200},
    {{Unit::group, 128, 64, 64, 64, 64, 4}, 2400},
    {{Unit::group, 64, 128, 64, 128, 64, 4}, 2400},
    {{Unit::group, 64, 64, 64, 64, 64, 5}, 2000},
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

// Rough costs, in cycles and in bytes per cycle of one processor.
constexpr double kCacheBandwidth = 32;
constexpr double kStepLatency = 250;
constexpr double kBlockLatency = 2500;
constexpr double kKernelLatency = 3500;
constexpr int kMostResidentBlocks = 4;

struct Sizes {
  double batches = 1;
  double rows = 1;
  double columns = 1;
  double depth = 1;
};

Sizes sizes_of(const Product& product) {
  const auto size = [](const std::vector<Expr>& variables) {
    return static_cast<double>(std::max<int64_t>(estimate(count_of(variables)), 1));
  };
  return {size(product.batches), size(product.rows), size(product.columns), size(product.depths)};
}

/// An upper bound, whichever way the operands lie.
int64_t shared_bytes(const Tiling& tiling, const Product& product) {
  const int64_t width = size_of(product.left->type);
  const int64_t lines = tiling.rows + tiling.columns;
  const int64_t padding =
      tiling.unit == Unit::scalar ? (lines + 2 * int64_t{tiling.depth}) * kVectorBytes : 0;
  return std::max(
      tiling.stages * (lines * tiling.depth * width + padding),
      int64_t{tiling.rows} * (tiling.columns + kSumPadding) * size_of(product.sum_type));
}

std::pair<Tiling, double> fastest(const Product& product, const Sizes& sizes,
                                  const Target& target) {
  const int width = size_of(product.left->type);
  std::pair<Tiling, double> best{{}, HUGE_VAL};
  for (auto [tiling, rate] : kCandidates) {
    if ((tiling.unit != Unit::scalar) != is_narrow_float(product.left->type)) continue;
    if (tiling.unit == Unit::group && !target.has_group_products()) continue;
    if (width > 4 && tiling.part_rows * tiling.part_columns > 16) continue;
    const double steps = std::ceil(sizes.depth / tiling.depth);
    if (count_of(product.depths).constant() && steps < tiling.stages - tiling.lag()) {
      tiling.stages = static_cast<int>(steps);
    }
    const int64_t fitting = target.shared_bytes / shared_bytes(tiling, product);
    if (fitting == 0) continue;
    const double blocks = sizes.batches * std::ceil(sizes.rows / tiling.rows) *
                          std::ceil(sizes.columns / tiling.columns);
    const double queued = std::ceil(blocks / target.processors);
    const double resident =
        std::min(queued, static_cast<double>(std::min<int64_t>(fitting, kMostResidentBlocks)));
    const double area = tiling.rows * tiling.columns;
    // One warp for each scheduler cannot keep the ordinary units busy.
    if (tiling.unit == Unit::scalar && resident < 2) rate *= 0.75;
    const double step =
        std::max({area * tiling.depth / rate, kStepLatency / resident,
                  (tiling.rows + tiling.columns) * tiling.depth * width / kCacheBandwidth});
    const double cycles = queued * (steps * step + area / 8 + kBlockLatency / resident);
    if (cycles < best.second) best = {tiling, cycles};
  }
  return best;
}

}  // namespace

int Tiling::threads() const {
  const int parts = (rows / part_rows) * (columns / part_columns);
  return parts * (unit == Unit::scalar ? 1 : unit == Unit::warp ? kWarpSize : 4 * kWarpSize);
}

std::optional<Product> as_product(const plan::Stage& stage) {
  const auto contraction = plan::as_contraction(stage);
  if (!contraction) return std::nullopt;
  Product product{*contraction, stage.reduction->variables, contraction->left->type};
  // With so little reuse, threads that read memory directly do better.
  const Sizes sizes = sizes_of(product);
  if (sizes.rows < 2 || sizes.columns < 4 || sizes.depth < 4) return std::nullopt;
  for (const ElementType type : {ElementType::float16, ElementType::bfloat16}) {
    const Scalar left = narrowed(product.left, type);
    const Scalar right = narrowed(product.right, type);
    if (!left || !right || product.sum_type != ElementType::float32) continue;
    product.left = left;
    product.right = right;
    break;
  }
  put_adjacent_last(product.depths, accesses_of({product.left}));
  return product;
}

Tiling choose_tiling(const Product& product, const Target& target) {
  return fastest(product, sizes_of(product), target).first;
}

int64_t parts_for_product(const Product& product, const Target& target) {
  constexpr int64_t kMostParts = 64;
  constexpr int64_t kShortestPart = 64;
  const auto depth = count_of(product.depths).constant();
  if (!depth) return 1;
  const Sizes whole = sizes_of(product);
  std::pair<double, int64_t> best{fastest(product, whole, target).second, 1};
  for (int64_t parts = 2; parts <= std::min(kMostParts, *depth / kShortestPart); ++parts) {
    // Parts must start at multiples of the widest vector.
    if (*depth % (parts * 8) != 0) continue;
    Sizes sizes = whole;
    sizes.batches *= static_cast<double>(parts);
    sizes.depth /= static_cast<double>(parts);
    const double traffic =
        2 * sizes.batches * sizes.rows * sizes.columns * size_of(product.sum_type);
    const double cycles = fastest(product, sizes, target).second + kKernelLatency +
                          traffic / (kCacheBandwidth * target.processors);
    best = std::min(best, {cycles, parts});
  }
  return best.second;
}

}  // namespace sessile::gpu
