#include "runtime/program.h"

#include <algorithm>

#include "base/error.h"

namespace sessile::runtime {

int donor_of(const Program& program, SlotId output) {
  const auto donation = std::ranges::find(program.donations, output, &Donation::output);
  if (donation == program.donations.end()) return -1;
  return static_cast<int>(std::ranges::find(program.inputs, donation->input) -
                          program.inputs.begin());
}

std::span<const SlotId> results_of(const Step& step) {
  if (const auto* branch = std::get_if<Branch>(&step)) return branch->results;
  if (const auto* repeat = std::get_if<Repeat>(&step)) return repeat->results;
  return {};
}

std::vector<SlotId> slots_of(const Step& step) {
  if (const auto* launch = std::get_if<Launch>(&step)) return launch->slots;
  if (const auto* extent = std::get_if<ReadExtent>(&step)) return {extent->slot};
  const auto* branch = std::get_if<Branch>(&step);
  std::vector<SlotId> slots = branch ? branch->inputs : std::get<Repeat>(step).inputs;
  for (SlotId result : results_of(step)) slots.push_back(result);
  return slots;
}

std::vector<Program*> nested_programs(const Step& step) {
  if (const auto* branch = std::get_if<Branch>(&step)) {
    return {branch->then_program.get(), branch->else_program.get()};
  }
  if (const auto* repeat = std::get_if<Repeat>(&step)) return {repeat->body.get()};
  return {};
}

void visit_launches(const Program& program, const std::function<void(const Launch&)>& visitor) {
  for (const Step& step : program.steps) {
    if (const auto* launch = std::get_if<Launch>(&step)) visitor(*launch);
    for (const Program* nested : nested_programs(step)) visit_launches(*nested, visitor);
  }
}

const AtomNode* as_symbol(const Expr& expression) {
  const AtomNode* atom = expression.atom();
  return atom && atom->kind == AtomKind::symbol ? atom : nullptr;
}

std::vector<int64_t> shape_of(const Slot& slot, std::span<const int64_t> symbols) {
  std::vector<int64_t> shape;
  shape.reserve(slot.shape.size());
  for (const Expr& dimension : slot.shape) {
    const int64_t size = evaluate(dimension, symbols);
    if (size < 0) {
      fail("tensor '{}': the dimension {} is {} for these inputs", slot.name, to_string(dimension),
           size);
    }
    shape.push_back(size);
  }
  if (std::ranges::count(shape, 0) != 0) return shape;
  int64_t elements = 1;
  for (int64_t size : shape) {
    if (__builtin_mul_overflow(elements, size, &elements) || elements > kLargestTensorElements) {
      fail("tensor '{}': the shape {} has more than the limit of {} elements", slot.name,
           to_string(Shape(shape.begin(), shape.end())), kLargestTensorElements);
    }
  }
  return shape;
}

int64_t bytes_of(const Slot& slot, std::span<const int64_t> symbols) {
  return Tensor{slot.type, shape_of(slot, symbols), nullptr}.bytes();
}

ArenaLayout lay_out(const Arena& arena, const std::function<int64_t(SlotId)>& bytes_of_slot) {
  ArenaLayout layout;
  std::vector<int64_t> ends;
  for (const Placement& placement : arena.placements) {
    int64_t offset = 0;
    for (int lower : placement.below) offset = std::max(offset, ends[lower]);
    layout.offsets.push_back(offset);
    ends.push_back(offset + aligned_size(bytes_of_slot(placement.slot)));
    layout.bytes = std::max(layout.bytes, ends.back());
  }
  return layout;
}

}  // namespace sessile::runtime
