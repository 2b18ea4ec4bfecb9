#pragma once

#include <atomic>
#include <vector>

#include "runtime/calls.h"
#include "runtime/weights.h"

namespace sessile::runtime {

struct Routine;

struct DonatedPort {
  int source = 0;  ///< Among the program's inputs, or the step's results.
  SlotId slot = -1;
  int output = -1;  ///< In `Program::outputs`, if it is one.
};

/// Consecutive launches, and the step after them that needs the host.
struct Segment {
  std::vector<const Launch*> launches;
  std::vector<LaunchSizes> sizes;
  int first_launch = 0;         ///< In `LoadedProgram::launches`.
  const Step* last = nullptr;   ///< Null in a routine's final segment alone.
  std::vector<Routine> nested;  ///< As `nested_programs` of `last`.
  /// What is allocated when the segment starts.
  std::vector<const Arena*> arenas;
  std::vector<int> outputs;  ///< Positions in `Program::outputs`.
  /// The operands of `last` that nothing else reads from then on, so that it may overwrite them.
  std::vector<SlotId> dying;
  std::vector<DonatedPort> donations;  ///< Of its results.
};

/// One program, outermost or nested, with its weights on the device.
struct Routine {
  const Program* program = nullptr;
  Weights weights;
  std::vector<Segment> segments;
  std::vector<DonatedPort> donations;
  Formulas formulas;
  /// For each slot of the workspace, the first there of the same type and shape.
  std::vector<SlotId> likes;
};

/// What all runs of a program share. It refers to the program, and never changes.
struct LoadedProgram {
  Routine root;
  std::vector<const Launch*> launches;  ///< As `visit_launches` counts them.
  int symbol_count = 0;
  size_t port_count = 0;  ///< The inputs and outputs of all routines.
  /// The one exception: by symbol, how many seeded draws there have been.
  mutable std::vector<std::atomic<int64_t>> draws;
};

LoadedProgram load(Program& program, Device& device, const Twins& twins);

}  // namespace sessile::runtime
