#pragma once

// Makes a kernel's engines work at the same time. An engine runs ahead by itself as far as its
// operands and the room for its results allow, so tiles that pass between engines get several
// copies.

#include "backend/isa/compiler/schedule/schedule.h"

namespace sessile::isa {

/// Gives the cycles that a schedule takes in the simulator.
using Stopwatch = std::function<double(const Selected&, const Schedule&)>;

/// The quickest schedule found. Its cost is in cycles. Those that cannot beat `limit` are left out.
std::optional<Schedule> overlap_engines(const Selected& kernel, const Repertoire& repertoire,
                                        const Stopwatch& stopwatch, double limit);

}  // namespace sessile::isa
