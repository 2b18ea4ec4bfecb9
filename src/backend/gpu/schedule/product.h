#pragma once

#include <optional>

#include "backend/gpu/instructions.h"
#include "plan/analysis/contraction.h"
#include "plan/ir/plan.h"

namespace sessile::gpu {

/// Tiles have no registers to compensate their sums in, so a deeper product is taken in parts.
inline constexpr int64_t kDeepestProduct = 16 << 10;
inline constexpr int64_t kDepthOfPart = 2048;

/// A contraction that is worth tiling. Its operands have the type in which they are staged: that
/// of the sum, or a narrow float or int8 if both are widened from it.
struct Product : plan::Contraction {
  std::vector<Expr> depths;
  ElementType sum_type = ElementType::float32;
  /// For each result: about how many instructions the stores take, and how many bytes they move.
  int result_instructions = 1;
  int result_bytes = 4;
  /// If not zero, it stands for an open count of rows.
  int64_t usual_rows = 0;
};

std::optional<Product> as_product(const plan::Stage& stage, int64_t usual_rows = 0);

/// Drops the stage's reduction, and puts its stores in terms of a row and a column, which it gives.
std::pair<Expr, Expr> flatten_stores(plan::Stage& stage, const Product& product);

/// Gives the operands their narrow type, if both have the same one.
void narrow_operands(Product& product);
bool suits_tensor_cores(const Product& product, const Target& target, Unit unit = Unit::warp);

/// Typical ones.
struct ProductSizes {
  double batches = 1;
  double rows = 1;
  double columns = 1;
  double depth = 1;
};

/// How a block computes one tile of a product.
struct Tiling {
  Unit unit = Unit::scalar;
  int rows = 0;
  int columns = 0;
  /// The part of the tile that one thread, warp or group of four warps holds.
  int part_rows = 0;
  int part_columns = 0;
  /// The terms of one step, and how many steps' operands shared memory holds.
  int depth = 0;
  int stages = 0;
  /// With two, a block has two sets of groups. One multiplies a tile while the other stores one.
  int turns = 1;
  /// So many of a step's last terms are known to be zero.
  int empty_terms = 0;
  /// Whether a thread holds the same sums however the operands lie, to match another product's.
  bool ignores_layouts = false;

  bool operator==(const Tiling&) const = default;
  int threads() const;
  /// Of those that multiply.
  int groups() const { return rows / part_rows * turns; }
};

/// The sums pass through shared memory, with this many unused columns against bank conflicts.
inline constexpr int kSumPadding = 8;

Tiling choose_tiling(const Product& product, const plan::Schedule& schedule, const plan::Plan& plan,
                     const Target& target);

/// Tiles of the same rows and threads that each span all of a product's columns.
struct ChainTilings {
  std::vector<Tiling> links;
  /// Whether the results stay in registers, and all later weights are staged at the start. If not,
  /// they pass through shared memory.
  bool are_held = false;
};

/// Answers if fusing the products pays.
std::optional<ChainTilings> choose_chain_tilings(const std::vector<Product>& products,
                                                 const Target& target);

/// Parts of a reduction start at multiples of the widest vector.
inline constexpr int64_t kPartMultiple = 8;
inline constexpr int64_t kShortestPart = 64;

/// Into how many parts the reduction should be split to keep the processors busy.
int64_t parts_for_product(const Product& product, const plan::Plan& plan, const Target& target);

/// The seconds for the product's usual rows, in the tiles and parts that suit `planned_rows`.
double seconds_as_planned(Product product, int64_t planned_rows, const plan::Plan& plan,
                          const Target& target);

}  // namespace sessile::gpu
