#include "runtime/calls.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "base/faults.h"

namespace sessile::runtime {

LaunchSizes::LaunchSizes(const Launch& launch, Formulas& formulas)
    : tasks(formulas.add(launch.tasks)), scratch_bytes(formulas.add(launch.scratch_bytes)) {
  for (const Expr& scalar : launch.scalars) scalars.push_back(formulas.add(scalar));
}

void LaunchSizes::set(Call& call, Formulas::Values& values) const {
  call.tasks = std::max<int64_t>(0, values[tasks]);
  call.scratch_bytes = call.tasks == 0 ? 0 : values[scratch_bytes];
  call.scalars.clear();
  if (call.tasks == 0) return;
  for (const Formulas::Id scalar : scalars) call.scalars.push_back(values[scalar]);
}

Call make_call(const Launch& launch) {
  Formulas formulas;
  const LaunchSizes sizes(launch, formulas);
  Formulas::Values values(formulas, {});
  Call call{.kernel = launch.kernel, .buffers = std::vector<std::byte*>(launch.slots.size())};
  sizes.set(call, values);
  return call;
}

std::vector<int64_t> buffer_bytes(const Program& program, const Launch& launch,
                                  std::span<const int64_t> symbols) {
  std::vector<int64_t> bytes;
  for (const SlotId slot : launch.slots) bytes.push_back(bytes_of(program.slots[slot], symbols));
  return bytes;
}

void find_waits(std::span<Call> calls, std::span<const Launch* const> launches,
                std::span<const Span> spans) {
  const auto meets = [&](SlotId slot, const std::vector<SlotId>& others) {
    return std::ranges::any_of(others, [&](SlotId other) {
      return spans[slot].begin < spans[other].end && spans[other].begin < spans[slot].end;
    });
  };
  std::vector<SlotId> touched;
  std::vector<SlotId> written;
  size_t wave = 0;
  for (size_t number = 0; number < calls.size(); ++number) {
    Call& call = calls[number];
    if (call.tasks == 0) continue;
    const Launch& launch = *launches[number];
    const auto writes = [&](SlotId slot) {
      return std::ranges::count(launch.read_only, slot) == 0;
    };
    call.waits =
        wave == 0 || wave == kLargestWave || std::ranges::any_of(launch.slots, [&](SlotId slot) {
          return meets(slot, writes(slot) ? touched : written);
        });
    if (call.waits) {
      touched.clear();
      written.clear();
      wave = 0;
    }
    ++wave;
    touched.insert(touched.end(), launch.slots.begin(), launch.slots.end());
    std::ranges::copy_if(launch.slots, std::back_inserter(written), writes);
  }
}

void raise_fault(const Fault& fault, const Launch& launch, std::string_view when) {
  const Description& description = launch.description;
  fail("{}{}: {}", when,
       description.origins.empty() ? description.name
                                   : fmt::to_string(fmt::join(description.origins, ", ")),
       describe_fault(fault.index, fault.extent));
}

}  // namespace sessile::runtime
