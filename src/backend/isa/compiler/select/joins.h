#pragma once

// Concatenations and paddings, which can be stored one part at a time.

#include "backend/isa/compiler/select/terms.h"

namespace sessile::isa {

struct Join {
  struct Part {
    NodeId source = 0;
    Coordinates origin;
  };

  /// Each is whole in it, and none overlaps another.
  std::vector<Part> parts;
  /// What lies between them.
  std::optional<Literal> fill;
};

std::optional<Join> as_join(const Terms& terms, NodeId node);

}  // namespace sessile::isa
