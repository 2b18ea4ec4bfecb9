#include "runtime/weights.h"

#include <algorithm>
#include <utility>

#include "base/mapped_file.h"
#include "runtime/calls.h"

namespace sessile::runtime {
namespace {

bool is_weight(const Slot& slot) {
  return slot.storage == Storage::constant || slot.storage == Storage::prepared;
}

void upload_constant(Slot& slot, std::byte* address, Queue& queue) {
  constexpr int64_t kChunk = 8 << 20;
  const Tensor constant = std::exchange(slot.constant, {});
  for (int64_t begin = 0; begin < constant.bytes(); begin += kChunk) {
    const int64_t bytes = std::min(kChunk, constant.bytes() - begin);
    queue.upload(address + begin, constant.data.get() + begin, bytes);
    release_file_pages(constant.data, begin, bytes);
  }
}

/// One block holds them all, so that small weights get huge pages too.
Weights allocate_weights(const Program& program, Device& device) {
  std::vector<int64_t> offsets(program.slots.size(), -1);
  int64_t bytes = 0;
  for (const Step& step : program.steps) {
    for (SlotId slot : slots_of(step)) {
      if (!is_weight(program.slots[slot]) || offsets[slot] >= 0) continue;
      offsets[slot] = bytes;
      bytes += aligned_size(bytes_of(program.slots[slot], {}));
    }
  }
  Weights weights{device.allocate(bytes), {}};
  for (int64_t offset : offsets) {
    weights.addresses.push_back(offset < 0 ? nullptr : weights.memory.get() + offset);
  }
  return weights;
}

/// Memory for a slot that only the preparation uses.
Memory stage(Slot& slot, Device& device, Queue& queue) {
  const bool is_constant = slot.storage == Storage::constant;
  if (is_constant && device.is_host()) return std::exchange(slot.constant, {}).data;
  Memory memory = device.allocate(bytes_of(slot, {}));
  if (is_constant) upload_constant(slot, memory.get(), queue);
  return memory;
}

void prepare(Program& program, const Weights& weights, Device& device, Queue& queue) {
  std::vector<int> uses_left(program.slots.size());
  for (const Launch& launch : program.preparation) {
    for (SlotId slot : launch.slots) ++uses_left[slot];
  }
  std::vector<Memory> staged(program.slots.size());
  for (const Launch& launch : program.preparation) {
    Sequence sequence;
    Call& call = sequence.calls.emplace_back(make_call(launch, 0, {}));
    call.buffers.clear();
    for (SlotId slot : launch.slots) {
      std::byte* kept = weights.addresses[slot];
      if (!kept && !staged[slot]) staged[slot] = stage(program.slots[slot], device, queue);
      call.buffers.push_back(kept ? kept : staged[slot].get());
    }
    queue.launch(sequence);
    if (const std::optional<Fault> fault = queue.wait()) raise_fault(*fault, launch);
    for (SlotId slot : launch.slots) {
      if (--uses_left[slot] != 0) continue;
      release_file_pages(std::exchange(staged[slot], {}), 0, bytes_of(program.slots[slot], {}));
    }
  }
}

}  // namespace

Weights load_weights(Program& program, Device& device, Queue& queue) {
  Weights weights = allocate_weights(program, device);
  for (size_t slot = 0; slot < program.slots.size(); ++slot) {
    if (weights.addresses[slot] && program.slots[slot].storage == Storage::constant) {
      upload_constant(program.slots[slot], weights.addresses[slot], queue);
    }
  }
  prepare(program, weights, device, queue);
  for (Slot& slot : program.slots) slot.constant = {};
  queue.wait();
  return weights;
}

}  // namespace sessile::runtime
