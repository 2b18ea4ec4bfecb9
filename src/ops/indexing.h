#pragma once

#include <optional>
#include <vector>

#include "ops/value.h"

namespace sessile::ops {

/// The elements of a short integer list. Those that only a run knows become symbols, after being
/// clamped to the range of symbols.
std::vector<Expr> expressions_of(const Value& list);
/// The same for sizes, which must not be negative.
Shape sizes_of(const Value& list);

// Indices count from the end when negative. One that is out of range is an error.

/// Replaces `axis` by the axes of `indices`.
Value gather(const Value& data, const Value& indices, int axis);
/// Each element of `indices` replaces its own coordinate on `axis`.
Value gather_elements(const Value& data, const Value& indices, int axis);
/// The last axis of `indices` holds coordinates for the axes of `data` after the batch axes.
Value gather_points(const Value& data, const Value& indices, int batch_rank);

/// The reverses of the last two. Without a combiner, the last of duplicate updates wins.
Value scatter_elements(const Value& data, const Value& indices, const Value& updates, int axis,
                       std::optional<Operation> combiner);
Value scatter_points(const Value& data, const Value& indices, const Value& updates,
                     std::optional<Operation> combiner);

/// The positions at which a boolean list is true.
Value true_positions(const Value& flags);

}  // namespace sessile::ops
