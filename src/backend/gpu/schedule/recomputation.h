#pragma once

// The schedule of kernels that recompute, which attention's gradient is made of. A block keeps some
// rows of each product's left factor on chip, and streams the keys past them.

#include "backend/gpu/schedule/tiles.h"

namespace sessile::gpu {

struct Recomputation {
  /// All have the same batches and one variable for the rows, and the keys as their columns.
  std::vector<Product> products;
  std::vector<Tiling> tilings;
  /// With loads of the products' results from the buffers -1, -2 and so on.
  plan::Scalar weights;
  plan::Stage last;
  /// If the last stage is a product.
  std::optional<Product> mixing;
  Tiling mixing_tiles;
  /// The product whose right tiles are the values too, if there is one.
  std::optional<size_t> holder;
  /// Only these keys count. Both are the same for all rows of a tile.
  Expr begin;
  Expr end;

  const std::vector<Expr>& batches() const { return products[0].batches; }
  const Expr& row() const { return products[0].rows[0]; }
  const Expr& key() const { return products[0].columns[0]; }
  int tile_rows() const { return tilings[0].rows; }
  int tile_keys() const { return tilings[0].columns; }
};

/// Answers if the kernel recomputes, and some tiles for it fit.
std::optional<Recomputation> as_recomputation(const plan::Kernel& kernel, const plan::Plan& plan,
                                              const Target& target);

/// A condition, free of the products, without which the weights are zero. It may be null.
plan::Scalar where_weights_count(const plan::Scalar& weights);

loop::Launch lower_recomputation(const Recomputation& recomputation, const plan::Plan& plan,
                                 const Target& target);

}  // namespace sessile::gpu
