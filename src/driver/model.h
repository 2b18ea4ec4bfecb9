#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/gpu/target.h"
#include "graph/graph.h"
#include "plan/ir/schedule.h"
#include "runtime/executor.h"

namespace sessile::driver {

struct Compiled;
class Accelerator;
class OffloadedModel;

struct Options {
  std::string target = "cpu";
  /// If set, it takes what it can, and `target` runs the rest.
  std::shared_ptr<Accelerator> accelerator;
  /// A name from `known_cpu_targets`. Empty means the fastest that this machine runs.
  std::string cpu_variant;
  /// See `cpu::Machine`. With it, small graphs get the plans and schedules of large ones.
  int cpu_shrinkage = 1;
  /// For tests: the GPU that schedules are made for, as far as the device can run them. With few
  /// processors, small graphs get the schedules of large ones.
  std::optional<gpu::Target> gpu;
  /// Zero means the cores that this process may use.
  int threads = 0;
  bool fuse_contractions = true;
  bool virtual_tensors = true;
  /// Whether Tensor Cores may round the operands of float32 products to TF32.
  bool tf32 = false;
  /// Whether a CPU may round the constant operands of float32 products to bfloat16.
  bool bf16 = false;
  /// The positions of the inputs whose memory a run may overwrite and return as an output.
  std::vector<int> donated;
  /// For some of those, the position of the output that is their next value. A CPU computes that in
  /// place where it can.
  std::map<int, int> successors;
  /// Whether a CPU shares workspace and equal weights with the other models that say so.
  bool share_memory = false;
  /// What to choose in the place of the cost models.
  plan::Schedules schedules;
  /// Empty means no disk cache.
  std::string cache_directory;
  /// If set, receives the IR after each stage: "graph", each of the planner's passes, "plan",
  /// "loop", then the target's source. The plan is then also verified after every pass.
  std::function<void(std::string_view stage, std::string_view text)> observer;
};

struct Port {
  std::string name;
  graph::TensorType type;
};

/// A compiled graph. Any number of threads may run it at once. Copies share it.
class Model {
 public:
  Model(const graph::Graph& graph, const Options& options);
  explicit Model(Compiled compiled);

  const std::vector<Port>& inputs() const;
  const std::vector<Port>& outputs() const;
  /// For each output, the position of the donated input that it overwrites, or -1.
  std::vector<int> donors() const;
  /// Checks the count, types and shapes of the inputs. The outputs belong to the caller. One with
  /// a donor shares that tensor's elements, unless they are misaligned or overlap another input.
  /// Others may lie in `destinations`.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs, runtime::Lengths* lengths = nullptr,
                          std::span<const Tensor> destinations = {}) const;
  /// The outputs that extend donated inputs.
  std::span<const runtime::Extension> extensions() const;
  /// The same, with the elements of inputs and outputs in the device's memory.
  std::vector<Tensor> run_on_device(const std::vector<Tensor>& inputs,
                                    const runtime::Resident& resident,
                                    runtime::Lengths* lengths = nullptr) const;
  /// Null unless it runs on a GPU.
  std::shared_ptr<runtime::Courier> courier() const;
  /// Waits for those runs, and raises their first fault.
  void synchronize() const;
  /// Runs once, and gives the seconds spent in each kernel, in the order of the report.
  std::vector<double> profile(const std::vector<Tensor>& inputs) const;
  /// JSON. Sizes are for the shapes of the latest run, or for typical ones before the first.
  std::string report() const;
  /// What `Options::schedules` can set.
  const plan::Knobs& knobs() const;
  bool is_offloaded() const;
  /// Raises `Error` unless it was compiled for an accelerator.
  const OffloadedModel& offloaded() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace sessile::driver
