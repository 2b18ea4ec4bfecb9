#pragma once

#include <array>
#include <string_view>

#include "base/element_type.h"

namespace sessile::cpu {

/// An instruction that multiplies narrow elements, and sums as many neighbours as fill a wide one.
struct DotProduct {
  std::string_view feature;
  ElementType sum;
  ElementType first;
  ElementType second;
  /// Whether the sums so far are an operand.
  bool accumulates = false;
  /// For vectors of 16, 32 and 64 bytes.
  std::array<std::string_view, 3> intrinsics;

  /// A uint32 stands for four codes, which are right as either kind of byte.
  bool takes(ElementType left, ElementType right) const {
    return left == first &&
           (right == second || (right == ElementType::uint32 && size_of(second) == 1));
  }
};

/// The one among a target's features that takes these operands in either order, or null.
const DotProduct* find_dot_product(std::string_view features, ElementType sum, ElementType left,
                                   ElementType right);

}  // namespace sessile::cpu
