#pragma once

// A model on a simulated accelerator, with the CPU for what that cannot do.

#include <list>
#include <memory>
#include <mutex>

#include "driver/offload/accelerator.h"
#include "driver/offload/runner.h"
#include "runtime/program.h"

namespace sessile::driver {

/// Tiles depend on sizes, so a graph with open dimensions is compiled for each set that it meets.
/// Runs take turns.
class OffloadedModel {
 public:
  /// The code for one set of sizes.
  struct Instance {
    isa::Offload offload;
    std::unique_ptr<isa::Machine> machine;
    std::optional<Runner> runner;
    double compile_seconds = 0;
  };

  OffloadedModel(const graph::Graph& graph, Options options);

  std::vector<Tensor> run(const std::vector<Tensor>& inputs) const;
  /// These are for the sizes of the latest run, or for typical ones before the first.
  std::string report() const;
  /// JSON: when each engine is busy, and what each layer takes.
  std::string timeline() const;
  std::shared_ptr<const Instance> latest() const;
  const isa::Description& description() const { return accelerator_->description(); }

 private:
  using Sizes = std::map<int, int64_t>;

  std::shared_ptr<Instance> instance_for(const Sizes& sizes) const;

  std::shared_ptr<Accelerator> accelerator_;
  Options host_options_;
  /// Empty once it is compiled for the only sizes that it can have.
  graph::Graph graph_;
  /// Only its inputs.
  runtime::Program signature_;
  Sizes typical_sizes_;
  mutable std::mutex mutex_;
  /// From the latest back.
  mutable std::list<std::pair<Sizes, std::shared_ptr<Instance>>> instances_;
};

/// JSON, as in a report.
std::string counts_as_json(const isa::Counts& counts, const isa::Description& description);

}  // namespace sessile::driver
