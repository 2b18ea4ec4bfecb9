#pragma once

// Runs the stages of an offloaded graph in turn: on the host, in the simulator, or as control flow.

#include "backend/isa/compiler/offload.h"
#include "driver/model.h"

namespace sessile::driver {

class Runner {
 public:
  /// A program, or a graph of the host, which then has a model.
  struct Work {
    const isa::Offload::Stage& stage;
    const isa::Offload& offload;
    const std::optional<Model>& model;
    /// In the latest run, and one before the first.
    int64_t runs = 0;
  };

  /// Compiles the host's graphs, and writes the constants to the machine. Both must outlive it.
  Runner(isa::Offload& offload, isa::Machine& machine, const Options& options);

  std::vector<Tensor> run(const std::vector<Tensor>& inputs, isa::Simulator& simulator);
  void reset_runs();
  /// In order, with the bodies of control flow in their places.
  std::vector<Work> works() const;

 private:
  const isa::Offload* offload_;
  isa::Machine* machine_;
  /// These two are by stage.
  std::vector<std::optional<Model>> models_;
  std::vector<std::vector<Runner>> bodies_;
  int64_t runs_ = 1;
};

}  // namespace sessile::driver
