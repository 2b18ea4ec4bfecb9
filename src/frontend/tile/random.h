#pragma once

#include "frontend/tile/arithmetic.h"

namespace sessile::tile {

/// Floats from zero to one, and the next state. Each column of the uint32 state [3, generators] is
/// one of L'Ecuyer's taus88 generators, and they take turns over the elements.
Operand draw_uniform(const Value& state, const Shape& shape);

}  // namespace sessile::tile
