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

/// The bytes of a slot, or any numbers that meet only where memory does.
struct Span {
  int64_t begin = 0;
  int64_t end = 0;
};

/// The most calls that run with no wait between them.
inline constexpr size_t kLargestWave = 8;

/// Sets `Call::waits`, which is false where a call and those before it write nothing that another
/// of them touches, as with projections of one input. `spans` has an entry for each slot.
void find_waits(std::span<Call> calls, std::span<const Launch* const> launches,
                std::span<const Span> spans);

[[noreturn]] void raise_fault(const Fault& fault, const Launch& launch, std::string_view when = {});

}  // namespace sessile::runtime
