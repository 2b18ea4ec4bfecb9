#pragma once

// The factors of a graph's products, as the planner's analysis of quantised values sees them.

#include "backend/isa/compiler/select/terms.h"

namespace sessile::isa {

inline bool is_byte(ElementType type) { return is_integer(type) && size_of(type) == 1; }

/// (source - zero point) * scales, and zero where the source's `real` does not hold.
struct Factor {
  Element source;
  std::optional<Element> zero_point;
  std::vector<Element> scales;
  /// Of the operator that dequantises it, if one does.
  std::string origin;
};

/// Answers if the source is a byte, and the rest stays the same as the `reduced` variables run.
std::optional<Factor> as_dequantized(const Terms& terms, const Element& operand,
                                     const Coordinates& reduced);
/// Any encoded operand, before its scales, if those stay the same.
std::optional<Factor> as_unscaled(const Terms& terms, const Element& operand,
                                  const Coordinates& reduced);
/// The length of the blocks along a reduction in which encoded operands keep their scales, or zero
/// if they have none.
int64_t block_of(const Terms& terms, std::span<const Element> operands, const Expr& reduced);
/// Past the cast that widens it, if it has one.
Factor as_plain(const Terms& terms, const Element& operand);

}  // namespace sessile::isa
