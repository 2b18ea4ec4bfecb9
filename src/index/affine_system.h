#pragma once

// Solves affine equations over the integers, so that a loop visits their solutions and nothing
// else. Index notation and the gradients of views both rest on this.

#include <optional>
#include <vector>

#include "index/index_map.h"

namespace sessile {

/// A sum of multiples of unknown integers, and an offset. Missing coefficients are zero.
struct Affine {
  std::vector<int64_t> coefficients;
  Expr offset;

  static Affine unknown(int number);
  bool has_unknowns() const;
};

/// A coefficient that overflows raises `Error`.
Affine operator+(Affine left, const Affine& right);
Affine operator*(Affine left, int64_t factor);

struct AffineSystem {
  /// Holds where the value lies in [0, extent).
  struct Range {
    Affine value;
    Expr extent;
  };

  int unknowns = 0;
  /// The coordinates of the element that a tuple of unknowns belongs to.
  std::vector<Affine> outputs;
  std::vector<Affine> zeros;
  std::vector<Range> ranges;
};

/// The tuples that belong to one element. Each of them occurs once as the free variables run, at a
/// point where the guard holds.
struct AffineSolution {
  Shape free_extents;
  /// The value of each range.
  Coordinates values;
  Guard guard;
  /// An unknown that takes infinitely many values, if there is one. The rest then means nothing.
  std::optional<int> unbounded;
};

/// The free variables are numbered from `first_variable` on.
AffineSolution solve(const AffineSystem& system, const Coordinates& element, int first_variable);

}  // namespace sessile
