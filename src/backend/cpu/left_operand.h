#pragma once

#include "backend/cpu/vectors.h"

namespace sessile::cpu {

/// The values of a reduction's inner variable, from `begin`, over which an operand reads one
/// tensor.
struct Segment {
  int64_t begin = 0;
  Expr variable;
  plan::Scalar value;
  /// The step along `variable`, if each row is one pointer, into a tensor or into padding.
  std::optional<Expr> stride;
};

/// Cuts the variable where the operand goes from one piece of a concatenation to the next.
std::vector<Segment> segments_of(const plan::Scalar& operand, const Expr& variable);

/// Whether the operand can be read along the variable `count` elements at a time, with one load.
bool is_made_of_words(const plan::Scalar& operand, const Expr& variable, int count);

/// Finds the rows of a product's left operand. Windows, padding, concatenations and gathers are all
/// resolved here, outside the inner loop, which then only steps along pointers.
class RowPointers {
 public:
  /// Reserves and fills a row for each padding value. Each step reads `word` elements.
  RowPointers(KernelBuilder& builder, const std::vector<Segment>& segments, int lanes, int word);

  /// The start of the row that the variables are bound to.
  Value find(const Segment& segment);

 private:
  Value find(const plan::Scalar& node, const Expr& stride);

  KernelBuilder& builder_;
  std::map<std::pair<uint64_t, uint64_t>, Value> padding_;
};

/// A padded operand, as it is in a tile that touches no border.
struct Interior {
  /// Holds for such a tile, with the row variable at its first row.
  Guard guard;
  /// A plain load, linear in `member`, which counts the tile's rows.
  plan::Scalar value;
  Expr member;
};

std::optional<Interior> interior_of(const plan::Scalar& operand, const Expr& row, int rows,
                                    const std::vector<Expr>& reduced);

}  // namespace sessile::cpu
