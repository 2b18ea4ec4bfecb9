#pragma once

// Reductions over the integer tuples that an affine system assigns to each element.

#include <functional>
#include <set>
#include <vector>

#include "index/affine_system.h"
#include "ops/value.h"

namespace sessile::ops {

/// Tuples as a box, in terms of its axis variables. Those outside the guard are skipped.
struct Tuples {
  /// The axes of the result, then those to reduce.
  Shape shape;
  int result_rank = 0;
  /// Of the system's ranges.
  Coordinates values;
  Guard guard;

  Shape result_shape() const { return part(shape, 0, result_rank); }
  std::vector<int> reduced_axes() const {
    return axis_range(result_rank, static_cast<int>(shape.size()));
  }
};

/// The system must bound its unknowns.
Tuples tuples_of(const AffineSystem& system, const Shape& shape);

/// A tensor of `shape`, whose elements `reduce` computes from their tuples. Where strides give
/// neighbouring elements different terms, as in a transposed convolution, it is called for each
/// phase, so that every call sees a plain convolution.
Value aggregate(const AffineSystem& system, const Shape& shape,
                const std::function<Value(const Tuples&)>& reduce);

/// An element of a tensor where the guard holds, and zero elsewhere.
struct Factor {
  Value tensor;
  Coordinates coordinates;
  Guard guard;
};

Guard in_bounds(const Coordinates& coordinates, const Shape& shape);

/// Sums one factor, or the product of two, in the accumulation type. A skipped tuple may be read as
/// a zero in one factor. The other one, which must then be finite, is added to `assumed_finite`.
Value sum_of_products(const Tuples& tuples, std::vector<Factor> factors,
                      std::vector<Value>* assumed_finite = nullptr);

/// The numbers of the variables in the expressions.
std::set<int> variables_of(const std::vector<Expr>& expressions);

/// The guard, in parts that share no variable.
std::vector<Guard> independent_parts(const Guard& guard);

/// Booleans that broadcast to the result, and say which elements have a tuple. Nothing if all do.
Value has_tuples(Builder& builder, const Tuples& tuples);

}  // namespace sessile::ops
