// Runs a model's programs again without data, to see when each engine works and on what.

#include <algorithm>
#include <nlohmann/json.hpp>

#include "driver/offload/model.h"

namespace sessile::driver {
namespace {

using Json = nlohmann::ordered_json;

constexpr size_t kSpans = 240;

/// For each engine, the share of each span of the run in which it is busy.
class Activity {
 public:
  Activity(size_t engines, double cycles)
      : shares(engines, std::vector<double>(kSpans)), span_(std::max(cycles, 1.0) / kSpans) {}

  void add(int engine, double start, double end) {
    for (auto number = static_cast<size_t>(start / span_);
         number < kSpans && static_cast<double>(number) * span_ < end; ++number) {
      const double begin = static_cast<double>(number) * span_;
      shares[engine][number] += (std::min(end, begin + span_) - std::max(start, begin)) / span_;
    }
  }

  std::vector<std::vector<double>> shares;

 private:
  double span_;
};

template <typename Value>
Json by_engine(const isa::Description& description, const std::vector<Value>& values) {
  Json result = Json::object();
  for (size_t number = 0; number < values.size(); ++number)
    result[description.engines[number]] = values[number];
  return result;
}

Json by_buffer(const isa::Description& description, const std::vector<int64_t>& bytes) {
  Json result = Json::object();
  for (size_t number = isa::kMainMemory + 1; number < bytes.size(); ++number)
    result[description.buffers[number].name] = bytes[number];
  return result;
}

}  // namespace

// A body that runs several times is shown once, and so many times as long.
std::string OffloadedModel::timeline() const {
  const std::shared_ptr<const Instance> instance = latest();
  const std::scoped_lock lock(mutex_);
  const std::vector<Runner::Work> works = instance->runner->works();
  int64_t total = 0;
  for (const Runner::Work& work : works) total += work.runs * work.stage.counts.cycles;
  const size_t engines = description().engines.size();
  Activity activity(engines, static_cast<double>(total));
  Json layers = Json::array();
  // A layer ends when it and all before it have.
  int64_t done = 0;
  for (const Runner::Work& work : works) {
    const auto* program = std::get_if<isa::Program>(&work.stage.work);
    if (program == nullptr) continue;
    const int64_t first = done;
    int64_t last = done;
    std::vector<int64_t> busy(engines);
    isa::Observers observers;
    observers.on_interval = [&](int engine, int64_t start, int64_t end) {
      activity.add(engine, static_cast<double>(first + start * work.runs),
                   static_cast<double>(first + end * work.runs));
      busy[engine] += (end - start) * work.runs;
      last = std::max(last, first + end * work.runs);
    };
    observers.on_probe = [&](int number) {
      const isa::Offload::Layer& layer = work.stage.layers[number];
      layers.push_back({{"origins", layer.origins},
                        {"start", done},
                        {"cycles", last - done},
                        {"runs", work.runs},
                        {"flops", layer.flops * work.runs},
                        {"engines", by_engine(description(), busy)},
                        {"buffer_bytes", by_buffer(description(), layer.bytes)}});
      std::ranges::fill(busy, 0);
      done = last;
    };
    accelerator_->simulator().time(*program, instance->offload.memory_bytes, observers);
  }
  std::vector<int64_t> sizes;
  for (const isa::Buffer& buffer : description().buffers)
    sizes.push_back(buffer.real_bytes(buffer.bytes()));
  const Json result = {{"layers", std::move(layers)},
                       {"timeline", by_engine(description(), activity.shares)},
                       {"buffer_bytes", by_buffer(description(), sizes)}};
  return result.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace sessile::driver
