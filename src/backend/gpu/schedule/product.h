#pragma once

#include <optional>

#include "backend/gpu/target.h"
#include "plan/analysis/contraction.h"

namespace sessile::gpu {

/// Tiles have no registers to compensate their sums in, so a deeper product is taken in parts.
inline constexpr int64_t kDeepestProduct = 16 << 10;
inline constexpr int64_t kDepthOfPart = 2048;

/// A contraction that is worth tiling. Its operands have the type in which they are staged: that
/// of the sum, or a narrow float if both are widened from it.
struct Product : plan::Contraction {
  std::vector<Expr> depths;
  ElementType sum_type = ElementType::float32;
};

std::optional<Product> as_product(const plan::Stage& stage);

/// Gives the operands their narrow type, if both have the same one.
void narrow_operands(Product& product);
bool suits_tensor_cores(const Product& product, const Target& target);

/// What multiplies two tiles in shared memory.
enum class Unit : uint8_t {
  scalar,  ///< Ordinary multiply-adds.
  warp,    ///< `mma.sync`
  group,   ///< `wgmma`
};

/// How a block computes one tile of a product. Sizes are powers of two.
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

  int threads() const;
  /// How many steps are still being multiplied when the next begins.
  int lag() const { return unit == Unit::group ? 1 : 0; }
};

/// The sums pass through shared memory, with this many unused columns against bank conflicts.
inline constexpr int kSumPadding = 8;

Tiling choose_tiling(const Product& product, const plan::Schedule& schedule, const Target& target);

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
int64_t parts_for_product(const Product& product, const Target& target);

}  // namespace sessile::gpu
