#pragma once

#include <vector>

#include "ops/value.h"

namespace sessile::ops {

/// A view node, even of a known value. `coordinates` are in terms of the shape's axis variables.
Value plain_view(const Shape& shape, IndexMap map, const std::vector<Value>& inputs);
Value plain_view(const Value& input, const Shape& shape, Coordinates coordinates);
/// The same, but a small view of known values is known.
Value view(const Shape& shape, IndexMap map, const std::vector<Value>& inputs);
Value view(const Value& input, const Shape& shape, Coordinates coordinates);
/// A view that has the scalar `fill` wherever the guard does not hold.
Value guarded_view(const Value& input, const Shape& shape, const Guard& guard,
                   Coordinates coordinates, const Value& fill);

/// The shape that both broadcast to, by NumPy's rules. `broadcast_coordinates` checks that they do.
Shape broadcast_shapes(Builder& builder, const Shape& left, const Shape& right);
/// Where a tensor of shape `from` holds the element at `point` of its broadcast to `to`.
Coordinates broadcast_coordinates(Builder& builder, const Shape& from, const Shape& to,
                                  const Coordinates& point);
Value broadcast_to(const Value& input, const Shape& shape);
/// A list with one element for each position of `axis`, made to broadcast at that rank.
Value along_axis(const Value& list, int axis, int rank);
/// The numbers below `count`, in the same way.
Value positions_along(Builder& builder, const Expr& count, int axis = 0, int rank = 1);
/// The only element, with rank zero.
Value as_scalar(const Value& input);

/// The value with exactly this shape, which its own must equal.
Value conform(const Value& value, const Shape& shape, std::string_view what);
Value reshape(const Value& input, const Shape& shape);
Value transpose(const Value& input, const std::vector<int>& permutation);
/// The reverse: axis k of the input becomes axis `places[k]`.
Value untranspose(const Value& input, const std::vector<int>& places);
Value move_axis(const Value& input, int from, int to);
/// `axes` are those of the result.
Value unsqueeze(const Value& input, const std::vector<int>& axes);
Value squeeze(const Value& input, const std::vector<int>& axes);
/// `count` elements, from `start` on, which must all exist.
Value slice(const Value& input, int axis, const Expr& start, const Expr& count,
            const Expr& step = 1);
/// The elements from `start` up to `end`, either of which may be negative or out of range.
Value clamped_slice(const Value& input, int axis, const Expr& start, const Expr& end, int64_t step);
/// The slice at one position, without the axis.
Value take(const Value& input, int axis, const Expr& position);
Value reverse(const Value& input, int axis);
Value concatenate(const std::vector<Value>& inputs, int axis);
Value tile(const Value& input, const Shape& repeats);
/// The last axis as `count` blocks of `size` elements, filled out with zeros.
Value in_blocks(const Value& rows, const Expr& count, const Expr& size);
/// Repeats each head of keys or values, on axis 1, for its group of query heads.
Value share_heads(const Value& input, const Expr& heads);

enum class PadMode : uint8_t { constant, edge, reflect, wrap };
/// Negative amounts crop. `fill` is a scalar, and zero if absent.
Value pad(const Value& input, const Shape& before, const Shape& after,
          PadMode mode = PadMode::constant, const Value& fill = {});

}  // namespace sessile::ops
