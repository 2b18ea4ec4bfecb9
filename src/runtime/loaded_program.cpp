#include "runtime/loaded_program.h"

#include <algorithm>

namespace sessile::runtime {
namespace {

void count_symbols(const Program& program, int& count) {
  const auto note = [&](const Expr& expression) {
    visit_atoms(expression, [&](const Atom& atom) {
      if (atom->kind == AtomKind::symbol) count = std::max(count, atom->number + 1);
    });
  };
  for (const Slot& slot : program.slots) std::ranges::for_each(slot.shape, note);
  for (const Requirement& requirement : program.requirements) note(requirement.condition);
  for (const Step& step : program.steps) {
    if (const auto* extent = std::get_if<ReadExtent>(&step)) note(extent->symbol);
  }
}

/// The donations whose inputs are among the sources.
std::vector<DonatedPort> donations_of(const Program& program, std::span<const SlotId> sources) {
  std::vector<DonatedPort> ports;
  for (const auto& [input, slot] : program.donations) {
    const auto source = std::ranges::find(sources, input);
    if (source == sources.end()) continue;
    const auto output = std::ranges::find(program.outputs, slot);
    ports.push_back({static_cast<int>(source - sources.begin()), slot,
                     output == program.outputs.end()
                         ? -1
                         : static_cast<int>(output - program.outputs.begin())});
  }
  return ports;
}

Routine load_routine(Program& program, Device& device, Queue& queue, Sharing& sharing,
                     LoadedProgram& loaded) {
  Routine routine{&program, load_weights(program, device, queue, sharing), {}, {}};
  count_symbols(program, loaded.symbol_count);
  loaded.port_count += program.inputs.size() + program.outputs.size();

  std::map<std::pair<ElementType, std::vector<Formulas::Id>>, SlotId> firsts;
  for (const Slot& slot : program.slots) {
    std::vector<Formulas::Id> shape;
    shape.reserve(slot.shape.size());
    for (const Expr& size : slot.shape) shape.push_back(routine.formulas.add(size));
    const auto id = static_cast<SlotId>(routine.likes.size());
    routine.likes.push_back(slot.storage == Storage::workspace
                                ? firsts.try_emplace({slot.type, shape}, id).first->second
                                : id);
  }

  const auto start_segment = [&] {
    routine.segments.emplace_back().first_launch = static_cast<int>(loaded.launches.size());
  };
  start_segment();
  std::vector<size_t> segment_of_step;
  std::vector<size_t> first_segment(program.slots.size(), program.steps.size());
  std::vector<int> uses_left(program.slots.size());
  for (const SlotId slot : program.outputs) ++uses_left[slot];
  for (const Step& step : program.steps) {
    for (const SlotId slot : slots_of(step)) ++uses_left[slot];
  }
  for (const Step& step : program.steps) {
    segment_of_step.push_back(routine.segments.size() - 1);
    const std::vector<SlotId> slots = slots_of(step);
    for (SlotId slot : slots) {
      --uses_left[slot];
      first_segment[slot] = std::min(first_segment[slot], segment_of_step.back());
    }
    Segment& segment = routine.segments.back();
    if (const auto* launch = std::get_if<Launch>(&step)) {
      segment.launches.push_back(launch);
      segment.sizes.emplace_back(*launch, routine.formulas);
      loaded.launches.push_back(launch);
      continue;
    }
    segment.last = &step;
    std::ranges::copy_if(slots, std::back_inserter(segment.dying), [&](SlotId slot) {
      return uses_left[slot] == 0 && std::ranges::count(slots, slot) == 1;
    });
    segment.donations = donations_of(program, results_of(step));
    for (Program* nested : nested_programs(step)) {
      segment.nested.push_back(load_routine(*nested, device, queue, sharing, loaded));
    }
    start_segment();
  }

  for (const Arena& arena : program.arenas) {
    routine.segments[segment_of_step[arena.step]].arenas.push_back(&arena);
  }
  routine.donations = donations_of(program, program.inputs);
  for (int position = 0; position < std::ssize(program.outputs); ++position) {
    if (std::ranges::count(program.donations, program.outputs[position], &Donation::output) != 0)
      continue;
    if (std::ranges::count(program.extensions, position, &Extension::output) != 0) continue;
    // No step mentions an output that is always empty.
    const size_t segment =
        std::min(first_segment[program.outputs[position]], routine.segments.size() - 1);
    routine.segments[segment].outputs.push_back(position);
  }
  return routine;
}

}  // namespace

LoadedProgram load(Program& program, Device& device, const Twins& twins) {
  LoadedProgram loaded;
  Sharing sharing{twins, {}};
  loaded.root = load_routine(program, device, *device.make_queue(), sharing, loaded);
  loaded.draws = std::vector<std::atomic<int64_t>>(loaded.symbol_count);
  return loaded;
}

}  // namespace sessile::runtime
