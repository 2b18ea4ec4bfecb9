#pragma once

#include "index/index_map.h"

namespace sessile::plan {

/// The least that a linear condition becomes as the variables run, if it is linear in them.
inline std::optional<Expr> least_over(Expr condition, const std::vector<Expr>& variables) {
  for (const Expr& variable : variables) {
    const auto stride = stride_of(condition, variable);
    if (!stride || !stride->constant()) return std::nullopt;
    condition = condition - *stride * variable +
                (stride->offset() < 0 ? *stride * (extent_of(variable) - 1) : 0);
  }
  return condition;
}

}  // namespace sessile::plan
