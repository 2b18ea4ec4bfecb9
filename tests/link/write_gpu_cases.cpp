// Writes the graphs that a real GPU is tested on, for the GPU kit, and lists them. It needs no
// LLVM.
//
//   sessile_gpu_cases FOLDER [GROUP ...]

#include <fmt/format.h>

#include <algorithm>
#include <cctype>
#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "backend/gpu/gpu_cases.h"
#include "graph/serialization.h"
#include "runtime/saved/container.h"

namespace sessile::testing {
namespace {

/// As a saved model without code.
void write(graph::Graph graph, const nlohmann::json& settings, const std::string& path) {
  runtime::Blobs blobs;
  runtime::Archive archive(blobs);
  archive(graph);
  std::ofstream file(path, std::ios::binary);
  file.exceptions(std::ios::failbit | std::ios::badbit);
  write_container({{"settings 1", settings.dump()}, {"graph 1", std::move(archive).written()}},
                  blobs, [&](std::string_view bytes) { file << bytes; });
}

void write(const Case& tested, const std::string& stem) {
  const gpu::Target& target = tested.target;
  write(tested.graph,
        {{"runs", tested.runs.size()},
         {"schedules", tested.schedules},
         {"gpu",
          {{"architecture", target.architecture},
           {"processors", target.processors},
           {"shared_bytes", target.shared_bytes},
           {"allows_tf32", target.allows_tf32}}}},
        stem + ".graph");
  graph::Graph inputs;
  for (const std::vector<Tensor>& run : tested.runs) {
    for (const Tensor& tensor : run)
      inputs.output(std::to_string(inputs.outputs().size()), inputs.constant(tensor));
  }
  write(inputs, {}, stem + ".inputs");
}

void write_groups(const std::filesystem::path& folder, const std::set<std::string>& wanted) {
  for (const auto& [group, make] : hardware_groups()) {
    if (!wanted.empty() && !wanted.contains(group)) continue;
    create_directories(folder / group);
    int number = 0;
    for (const Case& tested : make()) {
      std::string name = fmt::format("{}_{}", number++, tested.name);
      std::ranges::replace_if(name, [](char letter) { return std::isalnum(letter) == 0; }, '_');
      write(tested, folder / group / name);
      fmt::print("{}/{}\n", group, name);
    }
  }
}

}  // namespace
}  // namespace sessile::testing

int main(int count, char** words) {
  if (count < 2) return 2;
  sessile::testing::write_groups(words[1], {words + 2, words + count});
}
