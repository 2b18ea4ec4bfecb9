#include "runtime/twins.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace sessile::runtime {
namespace {

/// Numbers weights by their history: the same launches on the same constants give the same bytes.
class Finder {
 public:
  void visit(const Program& program) {
    const std::vector<int64_t> numbers = number_slots(program);
    const std::vector<bool> is_kept = kept_weights(program);
    for (size_t slot = 0; slot < numbers.size(); ++slot) {
      const auto found = first_.find(numbers[slot]);
      if (is_kept[slot] && found != first_.end()) twins[&program.slots[slot]] = found->second;
    }
    const std::vector<bool> is_prepared = slots_to_prepare(program, twins);
    for (size_t slot = 0; slot < numbers.size(); ++slot) {
      if (is_prepared[slot]) twins.erase(&program.slots[slot]);
      if (is_kept[slot]) first_.try_emplace(numbers[slot], &program.slots[slot]);
    }
    for (const Step& step : program.steps) {
      for (const Program* nested : nested_programs(step)) visit(*nested);
    }
  }

  Twins twins;

 private:
  enum Event : uint8_t { kGiven, kLaunched, kFilled };

  int64_t number_of(std::vector<int64_t> history) {
    return numbers_.try_emplace(std::move(history), std::ssize(numbers_)).first->second;
  }

  std::vector<int64_t> number_slots(const Program& program) {
    std::vector<int64_t> numbers;
    for (const Slot& slot : program.slots) {
      const bool is_weight = slot.storage == Storage::constant || slot.storage == Storage::prepared;
      const auto address = std::bit_cast<int64_t>(slot.constant.data.get());
      numbers.push_back(is_weight ? number_of({kGiven, address, bytes_of(slot, {})}) : -1);
    }
    for (const Launch& launch : program.preparation) {
      std::vector<int64_t> history = {kLaunched, launch.kernel, launch.tasks.offset()};
      for (const Expr& scalar : launch.scalars) history.push_back(scalar.offset());
      for (SlotId slot : launch.slots) history.push_back(numbers[slot]);
      const int64_t launched = number_of(std::move(history));
      for (int position = 0; position < std::ssize(launch.slots); ++position) {
        const SlotId slot = launch.slots[position];
        if (program.slots[slot].storage == Storage::prepared)
          numbers[slot] = number_of({kFilled, launched, position});
      }
    }
    return numbers;
  }

  std::map<std::vector<int64_t>, int64_t> numbers_;
  std::map<int64_t, const Slot*> first_;
};

}  // namespace

Twins find_twins(const Program& program) {
  Finder finder;
  finder.visit(program);
  return std::move(finder.twins);
}

std::vector<bool> kept_weights(const Program& program) {
  std::vector<bool> is_kept(program.slots.size());
  for (const Step& step : program.steps) {
    for (SlotId slot : slots_of(step)) {
      const Storage storage = program.slots[slot].storage;
      is_kept[slot] = storage == Storage::constant || storage == Storage::prepared;
    }
  }
  return is_kept;
}

std::vector<bool> slots_to_prepare(const Program& program, const Twins& twins) {
  std::vector<std::vector<const Launch*>> launches(program.slots.size());
  for (const Launch& launch : program.preparation) {
    for (SlotId slot : launch.slots) launches[slot].push_back(&launch);
  }
  const std::vector<bool> is_kept = kept_weights(program);
  std::vector<SlotId> pending;
  for (SlotId slot = 0; slot < std::ssize(is_kept); ++slot) {
    // A launch whose result nothing reads may still raise an error.
    if (is_kept[slot] ? !twins.contains(&program.slots[slot]) : launches[slot].size() == 1)
      pending.push_back(slot);
  }
  // A saved launch may not say which of its slots it writes, so all prepared ones count.
  std::vector<bool> is_needed(program.slots.size());
  while (!pending.empty()) {
    const SlotId slot = pending.back();
    pending.pop_back();
    if (is_needed[slot] || program.slots[slot].storage != Storage::prepared) continue;
    is_needed[slot] = true;
    for (const Launch* launch : launches[slot])
      std::ranges::copy(launch->slots, std::back_inserter(pending));
  }
  return is_needed;
}

}  // namespace sessile::runtime
