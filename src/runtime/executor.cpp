#include "runtime/executor.h"

#include <mutex>
#include <utility>

#include "base/error.h"
#include "runtime/forks.h"
#include "runtime/frame.h"

namespace sessile::runtime {

namespace {

void collect_constants(Program& program, std::vector<std::pair<Slot*, Tensor>>& constants) {
  for (Slot& slot : program.slots) constants.emplace_back(&slot, slot.constant);
  for (const Step& step : program.steps) {
    for (Program* nested : nested_programs(step)) collect_constants(*nested, constants);
  }
}

}  // namespace

struct Executor::State {
  using Frames = std::vector<std::unique_ptr<Frame>>;

  State(Program given, std::shared_ptr<Device> target, Deferral deferral)
      : program(std::move(given)),
        device(std::move(target)),
        defer(std::move(deferral)),
        twins(find_twins(program)) {
    if (!defer) loaded = load(program, *device, twins);
  }

  /// Loading takes the program's constants, so a failure has to put them back.
  void finish_loading() {
    std::vector<std::pair<Slot*, Tensor>> constants;
    collect_constants(program, constants);
    try {
      defer([&] { loaded = load(program, *device, twins); });
      defer = nullptr;
    } catch (...) {
      loaded = {};
      for (auto& [slot, constant] : constants) slot->constant = std::move(constant);
      throw;
    }
  }

  std::unique_ptr<Frame> take_frame(Frames& frames) {
    const std::scoped_lock lock(mutex);
    if (defer) finish_loading();
    if (frames.empty()) return std::make_unique<Frame>(loaded, *device);
    std::unique_ptr<Frame> frame = std::move(frames.back());
    frames.pop_back();
    return frame;
  }

  void synchronize() {
    if (device->is_host()) return;
    const std::scoped_lock lock(mutex);
    for (const Frames* frames : {&idle, &idle_borrowers}) {
      for (const auto& frame : *frames) frame->settle();
    }
  }

  std::vector<Tensor> run(const std::vector<Tensor>& inputs, const Resident* resident,
                          std::vector<double>* seconds, Lengths* lengths = nullptr,
                          std::span<const Tensor> destinations = {}) {
    if (inputs.size() != program.inputs.size()) {
      fail("expected {} inputs, found {}", program.inputs.size(), inputs.size());
    }
    if (resident == nullptr || resident->waits) synchronize();
    Frames& frames = resident != nullptr && resident->allocate ? idle_borrowers : idle;
    // A run that fails takes its frame with it, whatever state that is in.
    std::unique_ptr<Frame> frame = take_frame(frames);
    std::vector<Tensor> outputs;
    try {
      outputs = frame->run(inputs, resident, seconds, lengths, destinations);
    } catch (...) {
      if (frame->is_unsettled()) frame->settle();  // An earlier run's fault must not go with it.
      throw;
    }
    const std::scoped_lock lock(mutex);
    latest_symbols = frame->symbols().values();
    frames.push_back(std::move(frame));
    return outputs;
  }

  Program program;
  std::shared_ptr<Device> device;
  Deferral defer;
  Twins twins;
  LoadedProgram loaded;
  std::shared_ptr<Courier> courier;
  ForkSafeMutex mutex;
  Frames idle;
  /// Those that use their callers' memory and streams, and keep none between runs.
  Frames idle_borrowers;
  std::vector<int64_t> latest_symbols;
};

Executor::Executor(Program program, std::shared_ptr<Device> device, Deferral defer)
    : state_(std::make_unique<State>(std::move(program), std::move(device), std::move(defer))) {}

Executor::~Executor() = default;

bool Executor::has_twin(const Slot& slot) const { return state_->twins.contains(&slot); }

std::vector<Tensor> Executor::run(const std::vector<Tensor>& inputs, const Resident* resident,
                                  Lengths* lengths, std::span<const Tensor> destinations) const {
  return state_->run(inputs, resident, nullptr, lengths, destinations);
}

void Executor::synchronize() const { state_->synchronize(); }

std::vector<double> Executor::profile(const std::vector<Tensor>& inputs) const {
  std::vector<double> seconds;
  visit_launches(state_->program, [&](const Launch&) { seconds.push_back(0); });
  state_->run(inputs, nullptr, &seconds);
  return seconds;
}

std::shared_ptr<Courier> Executor::courier() const {
  if (state_->device->is_host()) return nullptr;
  const std::scoped_lock lock(state_->mutex);
  if (!state_->courier)
    state_->courier = std::make_shared<Courier>(state_->device, 2 * state_->program.inputs.size());
  return state_->courier;
}

const Program& Executor::program() const { return state_->program; }

std::vector<std::optional<int64_t>> Executor::latest_symbols() const {
  const std::scoped_lock lock(state_->mutex);
  std::vector<std::optional<int64_t>> symbols;
  for (int64_t value : state_->latest_symbols) {
    symbols.push_back(value == Symbols::kUnknown ? std::nullopt : std::optional(value));
  }
  return symbols;
}

}  // namespace sessile::runtime
