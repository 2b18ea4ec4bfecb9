#include "driver/saving.h"

#include "base/cpu_target.h"
#include "driver/pipeline.h"
#include "graph/files.h"
#include "graph/serialization.h"
#include "runtime/host/linker.h"
#include "runtime/saved/code.h"

namespace sessile::driver {
namespace {

constexpr std::string_view kSettings = "settings 1";
/// Version 2 of the file only widens what this may hold.
constexpr std::string_view kGraph = "graph 1";

std::string_view only_section(const runtime::Container& container, std::string_view name) {
  const std::vector<std::string_view> found = container.sections(name);
  if (found.size() != 1) fail("{} lacks its section '{}'", container.name(), name);
  return found[0];
}

runtime::Code code_for(const graph::Graph& graph, const Options& options) {
  const CpuTarget target = chosen_cpu(options);
  CpuProgram compiled = translate_to_cpu(graph, options);
  // What could not be loaded must fail now, and not where the file is deployed.
  runtime::link_objects(compiled.objects);
  return {target.name,
          target.triple,
          target.features,
          options.threads,
          std::move(compiled.program),
          std::move(compiled.objects),
          compiled.least.flops,
          compiled.least.bytes};
}

}  // namespace

void save(const graph::Graph& graph, const Options& options, std::string settings, bool is_portable,
          const runtime::Sink& sink) {
  const FileWatch files = graph::files_of(graph);
  files.check();
  runtime::Blobs blobs;
  runtime::Archive archive(blobs);
  archive(const_cast<graph::Graph&>(graph));
  runtime::Sections sections = {{std::string(kSettings), std::move(settings)},
                                {std::string(kGraph), std::move(archive).written()}};
  const std::vector<std::string> variants =
      options.cpu_variant.empty() ? runnable_cpu_targets() : std::vector{options.cpu_variant};
  Options each = options;
  for (const std::string& variant : variants) {
    if (options.target != "cpu" || options.accelerator) break;
    each.cpu_variant = variant;
    add_code(code_for(graph, each), sections, blobs);
    if (!is_portable) break;
    each.schedules = {};  // They were tuned for the first.
  }
  files.guard([&] { write_container(sections, blobs, sink); });
}

std::string_view settings_of(const runtime::Container& container) {
  return only_section(container, kSettings);
}

graph::Graph graph_of(const runtime::Container& container) {
  container.check_weights();
  graph::Graph graph;
  container.decode(only_section(container, kGraph),
                   [&](runtime::Archive& archive) { archive(graph); });
  return graph;
}

std::optional<Model> model_of(const runtime::Container& container, int threads) {
  size_t position = 0;
  std::optional<runtime::Code> code = find_code(container, &position);
  if (!code || (position > 0 && code->variant != runnable_cpu_targets()[0])) return std::nullopt;
  Statistics statistics{"cpu", code->variant, threads};
  statistics.cached_kernels = static_cast<int>(code->objects.size());
  statistics.least = {code->least_flops, code->least_bytes};
  auto executor = load_code(std::move(*code), container, statistics.threads);
  return Model(Compiled{std::move(executor), std::move(statistics)});
}

}  // namespace sessile::driver
