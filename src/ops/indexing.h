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

/// Where the elements of a window lie along one axis of a tensor: at `offset`, which is in terms of
/// the window's axis variables, plus any `start`. That is an integer tensor that broadcasts to the
/// window, and is clamped to [0, limit].
struct Place {
  Expr offset;
  Value start;
  Expr limit;
  /// Instead of that, a negative start counts from the end, and one out of range is an error.
  bool is_checked = false;
};
Value gather_window(const Value& data, const Shape& shape, const std::vector<Place>& places);
/// Updates are dropped where the optional `mask`, which broadcasts to them, is false.
Value scatter_window(const Value& data, const Value& updates, const std::vector<Place>& places,
                     std::optional<Operation> combiner, const Value& mask = {});
/// Each row's elements at its own `positions`, which are clamped.
Value along_rows(const Value& rows, const Value& positions);
/// Any integers as int64. An unsigned one that is too large for that saturates.
Value to_positions(const Value& integers);

/// The divisor, unchanged. If it holds integers, a zero among them fails the run that divides
/// `dividend` by it.
Value checked_divisor(const Value& divisor, const Value& dividend);

/// The positions at which a boolean list is true.
Value true_positions(const Value& flags);

}  // namespace sessile::ops
