#pragma once

#include <optional>

#include "plan/ir/plan.h"

namespace sessile::plan {

/// The value of a scalar of a finished plan whose indices are constants, if it reads only constants
/// and what the preparation makes of them element by element.
std::optional<Literal> known_value(const Scalar& scalar, const Plan& plan);

}  // namespace sessile::plan
