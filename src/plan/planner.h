#pragma once

#include "graph/graph.h"
#include "plan/ir/plan.h"

namespace sessile::plan {

/// What the planner knows of a target, and the user's switches.
struct Options {
  /// The memory near one worker in which a kernel's local buffers and reused operands must fit.
  int64_t local_bytes = 512 << 10;
  /// How many independent pieces of work a kernel needs to fill the target.
  int workers = 1;
  /// Whether a contraction may share a kernel with stages of other kinds.
  bool group_contractions = true;
  /// Whether it may share one with another contraction.
  bool fuse_contractions = true;
  /// Whether readers widen narrow elements as they load them, rather than read a wide copy.
  /// Constants always stay narrow.
  bool convert_operands = true;
  /// Of one worker, in float32. Winograd convolution is considered only if this is known.
  int multiply_adds_per_cycle = 0;
  /// Whether the target multiplies pairs of 16-bit integers in one step.
  bool multiply_pairs = false;
  /// Whether the back end runs a kernel's `Stream`.
  bool stream_softmax = false;
  /// A contraction with fewer results is not cut into the slices that its readers take.
  int64_t fewest_sliced_results = 0;
  /// If false, each node that the graph marks as moved is a real copy.
  bool virtual_tensors = true;
  /// The positions of the inputs whose memory may become an output's.
  std::vector<int> donated;
  /// Overrules the cost models, and notes what they decided. It may be null.
  std::shared_ptr<Choices> choices;
};

Plan make_plan(const graph::Graph& graph, const Options& options);

/// Raises `InternalError` unless the plan keeps the rules that `plan.h` states.
void verify(const Plan& plan);

/// A stage that only moves data.
struct Copy {
  std::string tensor;
  Expr bytes;  ///< Read and written.
  std::string reason;
};

/// Figures for reports, in terms of symbols.
struct Work {
  Expr flops;
  Expr bytes;
  bool only_moves_data = false;
  std::vector<Copy> copies;
};
Work work_of(const Kernel& kernel, const Plan& plan);

}  // namespace sessile::plan
