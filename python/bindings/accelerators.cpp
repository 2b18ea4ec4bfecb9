#include "accelerators.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "arrays.h"
#include "backend/isa/recorder.h"
#include "driver/offload/model.h"
#include "ops/value.h"
#include "text.h"
#include "threads.h"

namespace sessile::python {
namespace {

namespace nb = nanobind;
using nb::literals::operator""_a;
using driver::Accelerator;

/// A description in a saved model lacks the fields that came after its release.
template <typename Field>
void read(nb::handle object, const char* name, Field& field) {
  if (nb::cast<nb::dict>(object).contains(name)) field = nb::cast<Field>(object[name]);
}

std::vector<isa::Source::Access> accesses_of(nb::handle list) {
  std::vector<isa::Source::Access> accesses;
  for (const nb::handle given : list) {
    isa::Source::Access& access = accesses.emplace_back();
    read(given, "buffer", access.buffer);
    read(given, "starts", access.starts);
    read(given, "lengths", access.lengths);
    read(given, "strides", access.strides);
  }
  return accesses;
}

isa::Source source_of(const nb::dict& description) {
  isa::Source source;
  read(description, "name", source.name);
  read(description, "registers", source.registers);
  read(description, "approximations", source.approximations);
  for (const nb::handle given : description["memories"]) {
    isa::Source::Memory& memory = source.memories.emplace_back();
    read(given, "name", memory.name);
    read(given, "dimensions", memory.dimensions);
    read(given, "unit", memory.unit);
    read(given, "type", memory.type);
  }
  for (const nb::handle given : description["instructions"]) {
    isa::Source::Operation& operation = source.operations.emplace_back();
    read(given, "name", operation.name);
    read(given, "place", operation.place);
    read(given, "computational", operation.computational);
    read(given, "addressing", operation.addressing);
    read(given, "in_place", operation.in_place);
    read(given, "apart", operation.apart);
    read(given, "never_partial", operation.never_partial);
    read(given, "constraints", operation.constraints);
    read(given, "updates", operation.updates);
    read(given, "cost", operation.cost);
    read(given, "engine", operation.engine);
    read(given, "ideal", operation.ideal);
    read(given, "semantics", operation.semantics);
    operation.inputs = accesses_of(given["inputs"]);
    operation.outputs = accesses_of(given["outputs"]);
  }
  return source;
}

nb::object to_array(const Tensor& tensor) { return to_arrays({tensor.copy()})[0]; }

template <typename Argument>
std::function<void(Argument)> as_observer(nb::handle callback) {
  if (callback.is_none()) return nullptr;
  return [callback](Argument argument) {
    const Locked locked;
    callback(argument);
  };
}

/// Gives the counts as JSON. `mode` is "run", "count", "time" or "prepare".
std::string simulate(Accelerator& accelerator, const isa::Recorder& recorder, isa::Machine& machine,
                     const std::string& mode, nb::handle on_stray_read, nb::handle on_call,
                     nb::handle on_probe) {
  const isa::Observers observers{mode == "run", as_observer<const std::string&>(on_stray_read),
                                 as_observer<const std::string&>(on_call),
                                 as_observer<int>(on_probe), mode == "time"};
  const Unlocked unlocked;
  isa::Simulator& simulator = accelerator.simulator();
  return driver::counts_as_json(mode == "prepare"
                                    ? simulator.prepare(recorder.program(), machine, observers)
                                    : simulator.run(recorder.program(), machine, observers),
                                accelerator.description());
}

nb::list describe_slots(const isa::Offload& offload, const std::vector<int>& numbers) {
  nb::list slots;
  for (const int number : numbers) {
    const isa::Offload::Slot& slot = offload.slots[number];
    slots.append(nb::make_tuple(to_text(slot.name), *slot.address, dtype_of(slot.type.element),
                                *ops::fixed_sizes(slot.type.shape), slot.is_rearranged,
                                slot.is_constant ? to_array(slot.value) : nb::none()));
  }
  return slots;
}

void add_programs(const driver::OffloadedModel& model, nb::list& programs) {
  const isa::Description& description = model.description();
  std::shared_ptr<const driver::OffloadedModel::Instance> instance;
  {
    const Unlocked unlocked;
    instance = model.latest();
  }
  for (const auto& [stage, offload, host_model, runs] : instance->runner->works()) {
    const auto* program = std::get_if<isa::Program>(&stage.work);
    if (program == nullptr) continue;
    programs.append(nb::make_tuple(
        to_assembly(*program, description),
        to_c(*program, description, "program" + std::to_string(programs.size())),
        instance->offload.memory_bytes, describe_slots(offload, stage.inputs),
        describe_slots(offload, stage.outputs), driver::counts_as_json(stage.counts, description)));
  }
}

nb::list programs_of_model(const driver::Model& model) {
  nb::list programs;
  add_programs(model.offloaded(), programs);
  return programs;
}

nb::list programs_of_accelerator(Accelerator& accelerator) {
  std::vector<std::shared_ptr<const driver::OffloadedModel>> models;
  {
    const Unlocked unlocked;
    models = accelerator.models();
  }
  nb::list programs;
  for (const auto& model : models) add_programs(*model, programs);
  return programs;
}

}  // namespace

void define_accelerators(nb::module_& module) {
  nb::class_<Accelerator>(module, "Accelerator")
      .def("__init__",
           [](Accelerator* self, const nb::dict& description, int64_t budget,
              const nb::bytes& cache) {
             new (self) Accelerator(source_of(description), budget, from_bytes(cache));
           })
      .def("unused_instructions", &Accelerator::unused_instructions, nb::call_guard<Unlocked>())
      .def("progress", &Accelerator::progress)
      .def("simulate", simulate, "recorder"_a, "machine"_a, "mode"_a, "on_stray_read"_a.none(),
           "on_call"_a.none(), "on_probe"_a.none());

  nb::class_<isa::Recorder>(module, "Recorder")
      .def(nb::init())
      .def("call", &isa::Recorder::call)
      .def("start_loop", &isa::Recorder::start_loop)
      .def("end_loop", &isa::Recorder::end_loop)
      .def("probe", &isa::Recorder::probe);

  nb::class_<isa::Machine>(module, "Machine")
      .def("__init__",
           [](isa::Machine* self, const Accelerator& accelerator, int64_t bytes) {
             new (self) isa::Machine(accelerator.description(), bytes);
           })
      .def("define", &isa::Machine::define)
      .def("write",
           [](isa::Machine& self, int64_t address, const nb::list& array) {
             self.write(address, BorrowedArrays(array).tensors().at(0));
           })
      .def("read",
           [](const isa::Machine& self, int64_t address, nb::handle dtype,
              std::vector<int64_t> shape) {
             return to_array(self.read(address, element_type_of(dtype), std::move(shape)));
           })
      .def("buffer", [](const isa::Machine& self,
                        size_t number) { return to_array(self.buffers.at(number)); })
      .def_ro("registers", &isa::Machine::registers);

  module.def("describe_programs", programs_of_model);
  module.def("describe_programs", programs_of_accelerator);
  module.def(
      "timeline", [](const driver::Model& model) { return model.offloaded().timeline(); },
      nb::call_guard<Unlocked>());
  module.attr("default_search_budget") = isa::kDefaultBudget;
}

}  // namespace sessile::python
