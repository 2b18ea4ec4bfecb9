#include <nlohmann/json.hpp>
#include <numeric>

#include "base/error.h"
#include "driver/offload/model.h"

namespace sessile::driver {
namespace {

using Json = nlohmann::ordered_json;

Json describe(isa::Counts counts, const isa::Description& description) {
  counts.calls.resize(description.instructions.size());
  counts.traffic.resize(description.buffers.size());
  Json calls = Json::object();
  for (size_t number = 0; number < counts.calls.size(); ++number)
    calls[description.instructions[number].name] = counts.calls[number];
  Json read = Json::object();
  Json written = Json::object();
  for (size_t number = 0; number < counts.traffic.size(); ++number) {
    const isa::Buffer& buffer = description.buffers[number];
    read[buffer.name] = buffer.real_bytes(counts.traffic[number].read);
    written[buffer.name] = buffer.real_bytes(counts.traffic[number].written);
  }
  counts.engines.resize(description.engines.size());
  Json engines = Json::object();
  for (size_t number = 0; number < counts.engines.size(); ++number)
    engines[description.engines[number]] = counts.engines[number];
  return {{"cost", counts.cost},
          {"cycles", counts.cycles},
          {"engines", engines},
          {"instructions", std::accumulate(counts.calls.begin(), counts.calls.end(), int64_t{0})},
          {"calls", calls},
          {"bytes_read", read},
          {"bytes_written", written}};
}

}  // namespace

std::string counts_as_json(const isa::Counts& counts, const isa::Description& description) {
  return describe(counts, description).dump();
}

std::string OffloadedModel::report() const {
  const std::shared_ptr<const Instance> instance = latest();
  const isa::Offload& offload = instance->offload;
  Json kernels = Json::array();
  Json copies = Json::array();
  isa::Counts total;
  int64_t host_workspace = 0;
  int programs = 0;
  const std::scoped_lock lock(mutex_);
  for (const auto& [stage, owner, model, runs] : instance->runner->works()) {
    if (model) {
      Json host = Json::parse(model->report());
      for (Json& copy : host["copies"]) {
        copy["kernel"] = copy["kernel"].get<size_t>() + kernels.size();
        copies.push_back(std::move(copy));
      }
      for (Json& kernel : host["kernels"]) kernels.push_back(std::move(kernel));
      host_workspace = std::max(host_workspace, host["workspace_bytes"].get<int64_t>());
      continue;
    }
    total.add(stage.counts, runs);
    int64_t flops = 0;
    std::vector<std::string> origins;
    for (const isa::Offload::Layer& layer : stage.layers) {
      flops += layer.flops;
      for (const std::string& origin : layer.origins) {
        if (std::ranges::count(origins, origin) == 0) origins.push_back(origin);
      }
    }
    const isa::Counts::Traffic& traffic = stage.counts.traffic[isa::kMainMemory];
    kernels.push_back({{"name", fmt::format("program{}", programs++)},
                       {"flops", flops},
                       {"bytes", traffic.read + traffic.written},
                       {"origins", origins},
                       {"cost", stage.counts.cost},
                       {"cycles", stage.counts.cycles},
                       {"runs", runs}});
  }
  int64_t workspace = host_workspace;
  for (int number = 0; number < std::ssize(offload.slots); ++number) {
    const graph::TensorType& type = offload.slots[number].type;
    if (!offload.slots[number].is_constant && std::ranges::count(offload.inputs, number) == 0 &&
        std::ranges::count(offload.outputs, number) == 0)
      workspace += estimate(element_count(type.shape)) * size_of(type.element);
  }
  Json host_operations = Json::array();
  for (const auto& [operation, origin, reason] : offload.host_operations) {
    host_operations.push_back({{"op", operation}, {"reason", reason}});
    if (!origin.empty()) host_operations.back()["part_of"] = origin;
  }
  const Json report = {{"target", description().name},
                       {"kernels", std::move(kernels)},
                       {"copies", std::move(copies)},
                       {"workspace_bytes", workspace},
                       {"host_ops", std::move(host_operations)},
                       {"accelerator", describe(total, description())},
                       {"compile_seconds", {{"total", instance->compile_seconds}}}};
  return report.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace sessile::driver
