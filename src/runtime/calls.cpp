#include "runtime/calls.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "base/faults.h"

namespace sessile::runtime {

Call make_call(const Launch& launch, int number, std::span<const int64_t> symbols) {
  Call call;
  call.kernel = launch.kernel;
  call.launch = number;
  call.tasks = std::max<int64_t>(0, evaluate(launch.tasks, symbols));
  call.buffers.resize(launch.slots.size());
  if (call.tasks == 0) return call;
  call.scratch_bytes = evaluate(launch.scratch_bytes, symbols);
  call.scalars.reserve(launch.scalars.size());
  for (const Expr& scalar : launch.scalars) call.scalars.push_back(evaluate(scalar, symbols));
  return call;
}

std::vector<int64_t> buffer_bytes(const Program& program, const Launch& launch,
                                  std::span<const int64_t> symbols) {
  std::vector<int64_t> bytes;
  for (const SlotId slot : launch.slots) bytes.push_back(bytes_of(program.slots[slot], symbols));
  return bytes;
}

void raise_fault(const Fault& fault, const Launch& launch) {
  const Description& description = launch.description;
  fail("{}: {}",
       description.origins.empty() ? description.name
                                   : fmt::to_string(fmt::join(description.origins, ", ")),
       describe_fault(fault.index, fault.extent));
}

}  // namespace sessile::runtime
