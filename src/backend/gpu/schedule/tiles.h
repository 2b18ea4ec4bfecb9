#pragma once

// The schedule of contractions. A block stages tiles of both operands in shared memory, several
// steps ahead of multiplying them, and then runs the stage's stores on its tile of sums.

#include "backend/gpu/schedule/product.h"
#include "loop/kernel_builder.h"

namespace sessile::gpu {

/// The tiles of a product: the digits of a tile's number, and its corner in terms of them.
struct TileGrid {
  std::vector<Expr> variables;
  Expr row;
  Expr column;
};

TileGrid grid_of(const Product& product, const Tiling& tiling);

loop::Launch lower_product(const plan::Stage& stage, const Product& product, const Tiling& tiling,
                           const plan::Plan& plan, const Target& target);

/// For kernels that stream keys: the rows of a block and of its parts, and the keys of a step.
struct KeyTiles {
  Unit unit;
  int rows;
  int part_rows;
  int keys;
};

/// The threads of one of their rows, without Tensor Cores.
inline constexpr int kRowThreads = 8;

/// Narrow products of the same rows, each of whose results is the next one's left operand. A block
/// takes some rows through all of them, and nothing in between leaves the chip.
struct Chain {
  std::vector<plan::Stage> stages;
  std::vector<Product> products;
  ChainTilings tilings;
};

std::optional<Chain> as_chain(const plan::Kernel& kernel, const plan::Plan& plan,
                              const Target& target);
loop::Launch lower_chain(const Chain& chain, const plan::Plan& plan, const Target& target);

}  // namespace sessile::gpu
