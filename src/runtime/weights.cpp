#include "runtime/weights.h"

#include <algorithm>
#include <utility>

#include "base/mapped_file.h"
#include "runtime/calls.h"
#include "runtime/host/commons.h"

namespace sessile::runtime {
namespace {

constexpr int64_t kUploadBytes = 4 << 20;
constexpr int64_t kPopulatedBytes = 16 << 20;

/// A weight is in memory twice while it is prepared. The largest go first, when little else is
/// there. Launches that share a slot keep their order.
std::vector<const Launch*> preparation_order(const Program& program, const Twins& twins) {
  std::vector<int64_t> urgency(program.slots.size());
  std::vector<std::pair<int64_t, const Launch*>> ranked(program.preparation.size());
  for (size_t number = ranked.size(); number-- > 0;) {
    const Launch& launch = program.preparation[number];
    int64_t rank = 0;
    for (SlotId slot : launch.slots)
      rank = std::max({rank, urgency[slot], bytes_of(program.slots[slot], {})});
    for (SlotId slot : launch.slots) urgency[slot] = rank;
    ranked[number] = {-rank, &launch};
  }
  std::ranges::sort(ranked);
  std::vector<const Launch*> order;
  const std::vector<bool> is_needed = slots_to_prepare(program, twins);
  for (const auto& [rank, launch] : ranked) {
    if (std::ranges::any_of(launch->slots, [&](SlotId slot) { return is_needed[slot]; }))
      order.push_back(launch);
  }
  return order;
}

class Loader {
 public:
  Loader(Program& program, Device& device, Queue& queue, Sharing& sharing)
      : program_(program),
        device_(device),
        queue_(queue),
        sharing_(sharing),
        order_(preparation_order(program, sharing.twins)) {}

  Weights load() && {
    allocate();
    for (size_t slot = 0; slot < program_.slots.size(); ++slot) {
      if (weights_.addresses[slot] && program_.slots[slot].storage == Storage::constant &&
          !has_twin(slot)) {
        upload(program_.slots[slot], claim(static_cast<SlotId>(slot)));
      }
    }
    prepare();
    for (SlotId slot = 0; slot < std::ssize(program_.slots); ++slot) {
      if (program_.slots[slot].storage == Storage::constant) intern(slot);
    }
    for (Slot& slot : program_.slots) slot.constant = {};
    queue_.wait();
    return std::move(weights_);
  }

 private:
  int64_t size_of_slot(SlotId slot) const { return bytes_of(program_.slots[slot], {}); }
  bool has_twin(size_t slot) const { return sharing_.twins.contains(&program_.slots[slot]); }

  /// One block holds them all, so that small weights get huge pages too. It fills from the start.
  void allocate() {
    const std::vector<bool> is_kept = kept_weights(program_);
    std::vector<int64_t> offsets(program_.slots.size(), -1);
    const auto place = [&](SlotId slot, Storage storage) {
      if (!is_kept[slot] || has_twin(slot) || program_.slots[slot].storage != storage ||
          offsets[slot] >= 0)
        return;
      offsets[slot] = bytes_;
      bytes_ += aligned_size(size_of_slot(slot));
    };
    for (SlotId slot = 0; slot < std::ssize(offsets); ++slot) place(slot, Storage::constant);
    for (const Launch* launch : order_) {
      for (SlotId slot : launch->slots) place(slot, Storage::prepared);
    }
    for (SlotId slot = 0; slot < std::ssize(offsets); ++slot) place(slot, Storage::prepared);
    weights_.memory = device_.allocate(bytes_);
    weights_.addresses.resize(offsets.size());
    for (size_t slot = 0; slot < offsets.size(); ++slot) {
      const Slot* weight = &program_.slots[slot];
      if (has_twin(slot)) {
        weights_.addresses[slot] = sharing_.addresses.at(sharing_.twins.at(weight));
      } else if (offsets[slot] >= 0) {
        weights_.addresses[slot] = sharing_.addresses[weight] =
            weights_.memory.get() + offsets[slot];
      }
    }
  }

  /// The address of a kept slot, with its pages and a few more in memory.
  std::byte* claim(SlotId slot) {
    std::byte* address = weights_.addresses[slot];
    if (has_twin(slot)) return address;
    const int64_t end = address - weights_.memory.get() + size_of_slot(slot);
    if (end > populated_) {
      const int64_t rounded =
          std::min(bytes_, (end + kPopulatedBytes - 1) / kPopulatedBytes * kPopulatedBytes);
      queue_.populate(weights_.memory.get() + populated_, rounded - populated_);
      populated_ = rounded;
    }
    return address;
  }

  /// For a slot that the preparation is done with.
  void intern(SlotId slot) {
    std::byte*& address = weights_.addresses[slot];
    if (device_.commons() == nullptr || address == nullptr || has_twin(slot)) return;
    const Memory& kept = weights_.borrowed.emplace_back(
        device_.commons()->intern({weights_.memory, address}, size_of_slot(slot)));
    address = sharing_.addresses[&program_.slots[slot]] = kept.get();
  }

  void upload(Slot& slot, std::byte* address) {
    const Tensor constant = std::exchange(slot.constant, {});
    for (int64_t begin = 0; begin < constant.bytes(); begin += kUploadBytes) {
      const int64_t bytes = std::min(kUploadBytes, constant.bytes() - begin);
      queue_.upload(address + begin, constant.data.get() + begin, bytes);
      release_file_pages(constant.data, begin, bytes);
    }
  }

  /// Memory for a slot that only the preparation uses.
  Memory stage(Slot& slot) {
    const bool is_constant = slot.storage == Storage::constant;
    if (is_constant && device_.is_host()) return std::exchange(slot.constant, {}).data;
    Memory memory = device_.allocate(bytes_of(slot, {}));
    if (is_constant) upload(slot, memory.get());
    return memory;
  }

  void prepare() {
    std::vector<int> uses_left(program_.slots.size());
    for (const Launch* launch : order_) {
      for (SlotId slot : launch->slots) ++uses_left[slot];
    }
    std::vector<Memory> staged(program_.slots.size());
    for (const Launch* launch : order_) {
      Sequence sequence;
      Call& call = sequence.calls.emplace_back(make_call(*launch));
      call.bytes = buffer_bytes(program_, *launch, {});
      call.buffers.clear();
      for (SlotId slot : launch->slots) {
        const bool is_kept = weights_.addresses[slot] != nullptr;
        if (!is_kept && !staged[slot]) staged[slot] = stage(program_.slots[slot]);
        call.buffers.push_back(is_kept ? claim(slot) : staged[slot].get());
      }
      queue_.launch(sequence);
      if (const std::optional<Fault> fault = queue_.wait()) raise_fault(*fault, *launch);
      for (SlotId slot : launch->slots) {
        if (--uses_left[slot] != 0) continue;
        release_file_pages(std::exchange(staged[slot], {}), 0, size_of_slot(slot));
        if (program_.slots[slot].storage == Storage::prepared) intern(slot);
      }
    }
  }

  Program& program_;
  Device& device_;
  Queue& queue_;
  Sharing& sharing_;
  std::vector<const Launch*> order_;
  Weights weights_;
  int64_t bytes_ = 0;
  int64_t populated_ = 0;
};

}  // namespace

Weights load_weights(Program& program, Device& device, Queue& queue, Sharing& sharing) {
  return Loader(program, device, queue, sharing).load();
}

}  // namespace sessile::runtime
