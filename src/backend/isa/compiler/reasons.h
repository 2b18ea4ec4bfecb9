#pragma once

// Why the host computes a node, in words for the user. Each must be true.

#include <string>

#include "backend/isa/compiler/schedule/search.h"

namespace sessile::isa {

/// What rules a node of fixed size out before any search, or nothing.
std::string objection_to(const Market& market, NodeId id);
std::string reason_for(Found::Obstacle obstacle, const Repertoire& repertoire, int64_t budget);

}  // namespace sessile::isa
