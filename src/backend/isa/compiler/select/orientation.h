#pragma once

#include "backend/isa/description.h"

namespace sessile::isa {

/// The compiler places tiles along the first dimension of a buffer. Where instructions address a
/// later one, this moves it to the front, so that the same calls mean the same.
void put_addresses_first(Description& description);

}  // namespace sessile::isa
