#include "driver/report/report.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>

#include "plan/cost/model.h"
#include "runtime/twins.h"

namespace sessile::driver {
namespace {

using Json = nlohmann::ordered_json;
using KnownSymbols = std::vector<std::optional<int64_t>>;

int64_t value_of(const Expr& expression, const KnownSymbols& symbols) {
  return estimate(expression, [&](const AtomNode& symbol) {
    return symbol.number < std::ssize(symbols) ? symbols[symbol.number] : std::nullopt;
  });
}

plan::CostModel cost_model_for(const KnownSymbols& symbols, const plan::Loads& loads) {
  plan::Sizes::Sample sample;
  for (int number = 0; number < std::ssize(symbols); ++number) {
    if (const auto size = symbols[number]) sample[number] = *size;
  }
  return {loads.hardware, plan::Sizes({sample}), loads.weight_bytes};
}

/// An alternative that is not taken, or a kernel of an empty tensor, is left out.
bool is_reported(const runtime::Launch& launch, const KnownSymbols& symbols) {
  return value_of(launch.tasks, symbols) > 0;
}

/// Describes a program, and those nested in it, for given values of the symbols.
class Reporter {
 public:
  Reporter(KnownSymbols symbols, const Statistics& statistics)
      : symbols_(std::move(symbols)),
        knobs_(statistics.choices->asked),
        loads_(statistics.loads.kernels),
        model_(cost_model_for(symbols_, statistics.loads)) {}

  /// `outer_bytes` of the enclosing programs' intermediates are alive meanwhile.
  void add(const runtime::Program& program, int64_t outer_bytes) {
    for (const runtime::VirtualTensor& tensor : program.virtual_tensors) add(tensor);
    const std::vector<int64_t> live = live_bytes(program);
    for (size_t number = 0; number < program.steps.size(); ++number) {
      const runtime::Step& step = program.steps[number];
      const int64_t bytes = outer_bytes + live[number];
      if (const auto* launch = std::get_if<runtime::Launch>(&step)) add(*launch, bytes);
      for (const runtime::Program* nested : runtime::nested_programs(step)) add(*nested, bytes);
    }
  }

  int64_t workspace_bytes(const runtime::Program& program) const {
    const auto size = [&](runtime::SlotId id) { return bytes_of(program.slots[id]); };
    int64_t bytes = 0;
    for (const runtime::Arena& arena : program.arenas) bytes += lay_out(arena, size).bytes;
    for (const runtime::Step& step : program.steps) {
      for (runtime::SlotId result : runtime::results_of(step)) bytes += size(result);
      for (const runtime::Program* nested : runtime::nested_programs(step)) {
        bytes += workspace_bytes(*nested);
      }
    }
    return bytes;
  }

  int64_t weight_bytes(const runtime::Program& program, const runtime::Executor& executor) const {
    const std::vector<bool> is_kept = runtime::kept_weights(program);
    int64_t bytes = 0;
    for (size_t slot = 0; slot < is_kept.size(); ++slot) {
      if (is_kept[slot] && !executor.has_twin(program.slots[slot]))
        bytes += bytes_of(program.slots[slot]);
    }
    for (const runtime::Step& step : program.steps) {
      for (const runtime::Program* nested : runtime::nested_programs(step)) {
        bytes += weight_bytes(*nested, executor);
      }
    }
    return bytes;
  }

  Json kernels = Json::array();
  Json copies = Json::array();
  Json virtual_tensors = Json::array();

 private:
  int64_t value(const Expr& expression) const { return value_of(expression, symbols_); }

  int64_t bytes_of(const runtime::Slot& slot) const {
    return value(element_count(slot.shape)) * size_of(slot.type);
  }

  /// For each step, the intermediates that it uses or that a later one still needs.
  std::vector<int64_t> live_bytes(const runtime::Program& program) const {
    std::map<runtime::SlotId, std::pair<size_t, size_t>> lives;
    for (size_t step = 0; step < program.steps.size(); ++step) {
      for (runtime::SlotId slot : runtime::slots_of(program.steps[step])) {
        lives.try_emplace(slot, step, step).first->second.second = step;
      }
    }
    std::vector<int64_t> changes(program.steps.size() + 1);
    for (const auto& [id, life] : lives) {
      const runtime::Slot& slot = program.slots[id];
      if (slot.storage != runtime::Storage::workspace && slot.storage != runtime::Storage::result)
        continue;
      changes[life.first] += bytes_of(slot);
      changes[life.second + 1] -= bytes_of(slot);
    }
    std::partial_sum(changes.begin(), changes.end(), changes.begin());
    return changes;
  }

  void add(const runtime::Launch& launch, int64_t live) {
    const size_t number = launches_++;
    if (!is_reported(launch, symbols_)) return;
    const runtime::Description& description = launch.description;
    for (const runtime::Copy& copy : description.copies) {
      copies.push_back({{"tensor", copy.tensor},
                        {"bytes", value(copy.bytes)},
                        {"reason", copy.reason},
                        {"kernel", kernels.size()}});
    }
    Json schedules = Json::object();
    for (const std::string& key : description.schedules) {
      Json& settings = schedules[key] = Json::object();
      if (!knobs_.contains(key)) continue;
      for (const auto& [name, knob] : knobs_.at(key)) settings[name] = knob.value;
    }
    kernels.push_back(
        {{"name", description.name},
         {"flops", value(description.flops)},
         {"bytes", value(description.bytes)},
         {"tasks", value(launch.tasks)},
         {"estimated_seconds",
          number < loads_.size() ? Json(model_.seconds(loads_[number]).mean()) : Json()},
         {"live_workspace_bytes", live},
         {"origins", description.origins},
         {"reason", description.reason},
         {"schedules", std::move(schedules)}});
  }

  void add(const runtime::VirtualTensor& tensor) {
    std::vector<int64_t> shape;
    for (const Expr& extent : tensor.shape) shape.push_back(value(extent));
    virtual_tensors.push_back({{"origin", tensor.origin},
                               {"dtype", name_of(tensor.type)},
                               {"shape", shape},
                               {"bytes", value(element_count(tensor.shape)) * size_of(tensor.type)},
                               {"map", tensor.map},
                               {"direction", tensor.is_written_through ? "write" : "read"}});
  }

  KnownSymbols symbols_;
  const plan::Knobs& knobs_;
  /// A loaded model has none.
  const std::vector<plan::Load>& loads_;
  plan::CostModel model_;
  size_t launches_ = 0;
};

Json describe_donations(const runtime::Program& program) {
  Json donations = Json::array();
  for (const runtime::Donation& donation : program.donations) {
    donations.push_back({{"input", program.slots[donation.input].name},
                         {"output", program.slots[donation.output].name}});
  }
  for (const runtime::Extension& extension : program.extensions) {
    donations.push_back({{"input", program.slots[program.inputs[extension.input]].name},
                         {"output", program.slots[program.outputs[extension.output]].name}});
  }
  return donations;
}

}  // namespace

std::vector<double> profile(const Compiled& compiled, const std::vector<Tensor>& inputs) {
  const std::vector<double> all = compiled.executor->profile(inputs);
  const KnownSymbols symbols = compiled.executor->latest_symbols();
  std::vector<double> reported;
  auto seconds = all.begin();
  visit_launches(compiled.executor->program(), [&](const runtime::Launch& launch) {
    if (is_reported(launch, symbols)) reported.push_back(*seconds);
    ++seconds;
  });
  return reported;
}

std::string make_report(const Compiled& compiled) {
  const runtime::Program& program = compiled.executor->program();
  const KnownSymbols symbols = compiled.executor->latest_symbols();
  Reporter reporter(symbols, compiled.statistics);
  reporter.add(program, 0);

  const Statistics& statistics = compiled.statistics;
  Json seconds = Json::object();
  for (const auto& [stage, elapsed] : statistics.seconds) seconds[stage] = elapsed;
  const Json report = {{"target", statistics.target},
                       {"variant", statistics.variant},
                       {"threads", statistics.threads},
                       {"kernels", std::move(reporter.kernels)},
                       {"copies", std::move(reporter.copies)},
                       {"virtual_tensors", std::move(reporter.virtual_tensors)},
                       {"donations", describe_donations(program)},
                       {"workspace_bytes", reporter.workspace_bytes(program)},
                       {"weight_bytes", reporter.weight_bytes(program, *compiled.executor)},
                       {"least_flops", value_of(statistics.least.flops, symbols)},
                       {"least_bytes", value_of(statistics.least.bytes, symbols)},
                       {"host_ops", Json::array()},
                       {"compiled_kernels", statistics.compiled_kernels},
                       {"cached_kernels", statistics.cached_kernels},
                       {"compile_seconds", std::move(seconds)}};
  // A model's names need not be valid UTF-8.
  return report.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace sessile::driver
