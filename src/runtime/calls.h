#pragma once

#include "index/formulas.h"
#include "runtime/device.h"
#include "runtime/program.h"

namespace sessile::runtime {

/// Those of a launch, among some formulas.
struct LaunchSizes {
  LaunchSizes(const Launch& launch, Formulas& formulas);

  /// Gives the call these sizes. It keeps its memory, since a decoder's change at every step.
  void set(Call& call, Formulas::Values& values) const;

  Formulas::Id tasks;
  Formulas::Id scratch_bytes;
  std::vector<Formulas::Id> scalars;
};

/// For a launch of fixed sizes. Its buffers are null.
Call make_call(const Launch& launch);
/// For `Call::bytes`.
std::vector<int64_t> buffer_bytes(const Program& program, const Launch& launch,
                                  std::span<const int64_t> symbols);

[[noreturn]] void raise_fault(const Fault& fault, const Launch& launch);

}  // namespace sessile::runtime
