#include "driver/report.h"

#include <algorithm>
#include <nlohmann/json.hpp>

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

int64_t workspace_bytes(const runtime::Program& program, const KnownSymbols& symbols) {
  const auto bytes_of_slot = [&](runtime::SlotId id) {
    const runtime::Slot& slot = program.slots[id];
    return value_of(element_count(slot.shape), symbols) * size_of(slot.type);
  };
  int64_t bytes = 0;
  for (const runtime::Arena& arena : program.arenas) bytes += lay_out(arena, bytes_of_slot).bytes;
  for (const runtime::Step& step : program.steps) {
    for (runtime::SlotId result : runtime::results_of(step)) bytes += bytes_of_slot(result);
    for (const runtime::Program* nested : runtime::nested_programs(step)) {
      bytes += workspace_bytes(*nested, symbols);
    }
  }
  return bytes;
}

}  // namespace

std::string make_report(const Compiled& compiled) {
  const runtime::Program& program = compiled.executor->program();
  const KnownSymbols symbols = compiled.executor->latest_symbols();
  Json kernels = Json::array();
  Json copies = Json::array();
  visit_launches(program, [&](const runtime::Launch& launch) {
    const runtime::Description& description = launch.description;
    const int64_t bytes = value_of(description.bytes, symbols);
    kernels.push_back({{"name", description.name},
                       {"flops", value_of(description.flops, symbols)},
                       {"bytes", bytes},
                       {"tasks", value_of(launch.tasks, symbols)},
                       {"origins", description.origins}});
    if (description.copy_reason.empty()) return;
    copies.push_back({{"tensor", description.copied_tensor},
                      {"bytes", bytes},
                      {"reason", description.copy_reason}});
  });

  const Statistics& statistics = compiled.statistics;
  Json seconds = Json::object();
  for (const auto& [stage, elapsed] : statistics.seconds) seconds[stage] = elapsed;
  const Json report = {{"target", statistics.target},
                       {"variant", statistics.variant},
                       {"threads", statistics.threads},
                       {"kernels", std::move(kernels)},
                       {"copies", std::move(copies)},
                       {"workspace_bytes", workspace_bytes(program, symbols)},
                       {"host_ops", Json::array()},
                       {"compiled_kernels", statistics.compiled_kernels},
                       {"cached_kernels", statistics.cached_kernels},
                       {"compile_seconds", std::move(seconds)}};
  // A model's names need not be valid UTF-8.
  return report.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace sessile::driver
