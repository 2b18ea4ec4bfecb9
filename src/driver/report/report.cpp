#include "driver/report/report.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <numeric>

#include "runtime/twins.h"

namespace sessile::driver {
namespace {

using Json = nlohmann::ordered_json;
using KnownSymbols = std::vector<std::optional<int64_t>>;

int64_t value_of(const Expr& expression, const KnownSymbols& symbols) {
  return estimate(replace(expression, [&](const AtomNode& atom) -> std::optional<Expr> {
    const bool is_listed = atom.kind == AtomKind::symbol && atom.number < std::ssize(symbols);
    return is_listed ? symbols[atom.number] : std::nullopt;
  }));
}

/// Describes a program, and those nested in it, for given values of the symbols.
class Reporter {
 public:
  Reporter(KnownSymbols symbols, const plan::Knobs& knobs)
      : symbols_(std::move(symbols)), knobs_(knobs) {}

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
    kernels.push_back({{"name", description.name},
                       {"flops", value(description.flops)},
                       {"bytes", value(description.bytes)},
                       {"tasks", value(launch.tasks)},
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
};

Json describe_donations(const runtime::Program& program) {
  Json donations = Json::array();
  for (const runtime::Donation& donation : program.donations) {
    donations.push_back({{"input", program.slots[donation.input].name},
                         {"output", program.slots[donation.output].name}});
  }
  return donations;
}

}  // namespace

std::string make_report(const Compiled& compiled) {
  const runtime::Program& program = compiled.executor->program();
  const KnownSymbols symbols = compiled.executor->latest_symbols();
  Reporter reporter(symbols, compiled.statistics.choices->asked);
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
