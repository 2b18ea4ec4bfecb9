#pragma once

#include <optional>
#include <unordered_set>

#include "index/expr.h"

namespace sessile::gpu {

/// In terms of symbols, no less than the magnitude of any sum of some of an expression's terms.
/// Nothing if that is too intricate.
std::optional<Expr> bound_of(const std::unordered_set<Expr, HashOfExpr>& expressions);

}  // namespace sessile::gpu
