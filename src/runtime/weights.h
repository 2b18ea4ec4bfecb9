#pragma once

#include <vector>

#include "runtime/device.h"
#include "runtime/program.h"
#include "runtime/twins.h"

namespace sessile::runtime {

/// The constant and prepared slots that the steps of one program read, on the device.
struct Weights {
  Memory memory;
  std::vector<Memory> borrowed;       ///< From the device's commons.
  std::vector<std::byte*> addresses;  ///< By slot, and null for all others.
};

/// What the programs of one model share while they are loaded.
struct Sharing {
  const Twins& twins;
  std::map<const Slot*, std::byte*> addresses;
};

/// Runs the preparation, and takes the constants out of the program, but not out of those nested in
/// it. Each is let go after its last use, so that a weight is never long in memory twice.
Weights load_weights(Program& program, Device& device, Queue& queue, Sharing& sharing);

}  // namespace sessile::runtime
