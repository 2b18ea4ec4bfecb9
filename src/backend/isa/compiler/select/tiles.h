#pragma once

// A tile is a sequence of elements in the order in which an instruction's operand packs them.

#include <optional>
#include <vector>

#include "backend/isa/compiler/select/terms.h"

namespace sessile::isa {

inline constexpr size_t kMostDigits = 16;

struct Tile {
  /// The position in the sequence is a number with these digits, from the outermost on.
  std::vector<int64_t> digits;
  /// In terms of `variables` and of loops.
  Element element;
  /// Whether any values would do.
  bool is_idle = false;

  Coordinates variables() const { return axis_variables({digits.begin(), digits.end()}); }
  int64_t size() const;
  bool operator==(const Tile&) const = default;
};

/// The same sequence with as few digits as its coordinates allow.
Tile merge_digits(Tile tile);

/// A position as an offset and a multiple of each digit of some variables.
struct Linear {
  struct Digit {
    int variable = 0;
    /// What one step adds to the variable.
    int64_t weight = 1;
    int64_t extent = 1;
    int64_t stride = 0;
  };

  Expr offset;
  /// In the order of the variables, and from the outermost on within each.
  std::vector<Digit> digits;
};

/// Splits the variables into as few digits as make the position linear, if any do.
std::optional<Linear> linearize(const Expr& position, const Coordinates& variables);

}  // namespace sessile::isa
