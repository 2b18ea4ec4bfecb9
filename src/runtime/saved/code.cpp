#include "runtime/saved/code.h"

#include <algorithm>

#include "base/cpu_target.h"
#include "runtime/host/cores.h"
#include "runtime/host/linker.h"

namespace sessile::runtime {

// Together with the interface of kernels, these are the sections "code 1" and "code 2".

void transfer(Archive& archive, Slot& slot) {
  archive.choice(slot.storage, static_cast<int>(Storage::result) + 1);
  archive(slot.type, slot.shape, slot.name);
  if (slot.storage == Storage::constant) archive(slot.constant);
}

void transfer(Archive& archive, Copy& copy) { archive(copy.tensor, copy.bytes, copy.reason); }

void transfer(Archive& archive, Launch& launch) {
  Description& about = launch.description;
  archive(launch.kernel, launch.slots, launch.scalars, launch.tasks, launch.scratch_bytes);
  archive(about.name, about.origins, about.flops, about.bytes, about.copies, about.reason);
}

void transfer(Archive& archive, ReadExtent& step) { archive(step.symbol, step.slot, step.origin); }

void transfer(Archive& archive, Branch& step) {
  archive(step.then_program, step.else_program, step.inputs, step.results);
}

void transfer(Archive& archive, Repeat& step) {
  archive(step.body, step.carried, step.inputs, step.results);
}

void transfer(Archive& archive, Placement& placement) { archive(placement.slot, placement.below); }

void transfer(Archive& archive, Arena& arena) { archive(arena.step, arena.placements); }

void transfer(Archive& archive, Donation& donation) { archive(donation.input, donation.output); }

void transfer(Archive& archive, Extension& extension) {
  archive(extension.input, extension.output, extension.axis, extension.room, extension.length);
}

void transfer(Archive& archive, VirtualTensor& tensor) {
  archive(tensor.origin, tensor.type, tensor.shape, tensor.map, tensor.is_written_through);
}

void transfer(Archive& archive, Program& program) {
  archive(program.slots, program.inputs, program.outputs, program.requirements, program.preparation,
          program.steps, program.arenas, program.donations, program.virtual_tensors);
}

namespace {

constexpr std::string_view kSection = "code 2";
/// It lacks the extensions, and what each launch only reads.
constexpr std::string_view kFirstSection = "code 1";

void transfer_body(Archive& archive, Code& code, bool is_first_version = false) {
  archive(code.threads, code.program, code.objects, code.least_flops, code.least_bytes);
  if (is_first_version) return;
  archive(code.program.extensions);
  visit_launches(code.program,
                 [&](const Launch& launch) { archive(const_cast<Launch&>(launch).read_only); });
}

}  // namespace

void add_code(Code code, Sections& sections, Blobs& blobs) {
  Archive archive(blobs);
  archive(code.variant, code.triple, code.features);
  transfer_body(archive, code);
  sections.emplace_back(kSection, std::move(archive).written());
}

std::optional<Code> find_code(const Container& container, size_t* position) {
  const bool is_first_version = container.sections(kSection).empty();
  const std::vector<std::string_view> sections =
      container.sections(is_first_version ? kFirstSection : kSection);
  for (size_t number = 0; number < sections.size(); ++number) {
    Code code;
    bool is_runnable = false;
    container.decode(sections[number], [&](Archive& archive) {
      archive(code.variant, code.triple, code.features);
      is_runnable = can_run(code.triple, code.features);
      if (is_runnable) transfer_body(archive, code, is_first_version);
    });
    if (position != nullptr) *position = number;
    if (is_runnable) return code;
  }
  return std::nullopt;
}

std::unique_ptr<Executor> load_code(Code code, const Container& container, int& threads) {
  if (threads == 0) threads = code.threads;
  if (threads == 0) threads = std::min(available_cores(), kLargestThreadCount);
  if (threads < 1 || threads > kLargestThreadCount)
    fail("threads: expected a count from 1 to {}, found {}", kLargestThreadCount, threads);
  auto device = make_host_device(link_objects(code.objects), ThreadPool::shared(threads));
  const auto guard = [container](const std::function<void()>& load) {
    container.file().guard([&] {
      container.check_weights();
      load();
    });
  };
  if (!container.are_weights_checked())
    return std::make_unique<Executor>(std::move(code.program), device, guard);
  std::unique_ptr<Executor> executor;
  guard([&] { executor = std::make_unique<Executor>(std::move(code.program), device); });
  return executor;
}

}  // namespace sessile::runtime
