#pragma once

#include "runtime/device.h"
#include "runtime/program.h"

namespace sessile::runtime {

/// The call with its sizes evaluated, and null for its buffers.
Call make_call(const Launch& launch, int number, std::span<const int64_t> symbols);
/// For `Call::bytes`.
std::vector<int64_t> buffer_bytes(const Program& program, const Launch& launch,
                                  std::span<const int64_t> symbols);

[[noreturn]] void raise_fault(const Fault& fault, const Launch& launch);

}  // namespace sessile::runtime
