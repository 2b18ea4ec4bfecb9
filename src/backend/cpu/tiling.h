#pragma once

#include <span>

#include "backend/cpu/product.h"

namespace sessile::cpu {

/// value == outer * size + inner. The last tile's inner variable is shorter.
struct Tile {
  Expr outer;
  Expr inner;
  Expr value;
};
Tile cut_variable(const Expr& variable, const Expr& size);

/// A size of at most `most` that cuts `extent` into tiles of nearly the same size.
int64_t even_size(int64_t extent, int64_t most);

/// A bound without variables on the extent of a tile.
Expr upper_bound(const Expr& extent);

/// Replaces the variables by one, in the place of the last of them.
Expr flatten_variables(plan::Stage& stage, const std::vector<Expr>& variables);

/// The last of the variables that can count as one, while stores that run along them stay linear.
std::vector<Expr> flattenable_suffix(std::span<const plan::Stage> stages,
                                     std::vector<Expr> variables);

}  // namespace sessile::cpu
