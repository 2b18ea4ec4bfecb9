#pragma once

#include <map>

#include "runtime/program.h"

namespace sessile::runtime {

/// For a weight of a nested program, an equal one in a program that is loaded earlier. It uses that
/// one's memory.
using Twins = std::map<const Slot*, const Slot*>;

/// The program must still hold its constants.
Twins find_twins(const Program& program);

/// By slot: whether it is a constant or prepared one that a step reads.
std::vector<bool> kept_weights(const Program& program);

/// By slot: whether it is a prepared one that the preparation has to fill, given these twins.
std::vector<bool> slots_to_prepare(const Program& program, const Twins& twins);

}  // namespace sessile::runtime
