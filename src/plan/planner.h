#pragma once

#include "graph/graph.h"
#include "plan/cost/hardware.h"
#include "plan/ir/plan.h"

namespace sessile::plan {

/// What the planner knows of a target, and the user's switches.
struct Options {
  Hardware hardware;
  /// Whether the back end runs kernels under conditions.
  bool keep_alternatives = false;
  /// Whether a contraction may share a kernel with stages of other kinds.
  bool group_contractions = true;
  /// Whether it may share one with another contraction.
  bool fuse_contractions = true;
  /// Whether readers widen narrow elements as they load them, rather than read a wide copy.
  /// Constants always stay narrow.
  bool convert_operands = true;
  /// Whether it runs the kernels of Winograd convolutions.
  bool use_winograd = false;
  /// Whether the target multiplies pairs of 16-bit integers in one step.
  bool multiply_pairs = false;
  /// How quantised activations are stored, and whether it multiplies four of them by int8 in one
  /// step.
  ElementType activation_byte = ElementType::uint8;
  bool multiply_bytes = false;
  /// The same for pairs of bfloat16.
  bool multiply_bfloat16 = false;
  /// Whether the back end decodes quantised weights as it multiplies, and whether it multiplies
  /// their codes by bytes.
  bool decode_weights = false;
  bool multiply_codes = false;
  /// Whether the user lets products with weights round their operands to bfloat16.
  bool round_to_bfloat16 = false;
  /// Whether the back end runs a kernel's `Stream`.
  bool stream_softmax = false;
  /// Whether it has a schedule for `Kernel::recomputes`.
  bool recompute_pairs = false;
  /// A contraction with fewer results is not cut into the slices that its readers take.
  int64_t fewest_sliced_results = 0;
  /// If false, each node that the graph marks as moved is a real copy.
  bool virtual_tensors = true;
  /// The positions of the inputs whose memory may become an output's.
  std::vector<int> donated;
  /// For some of those, the position of the output that is their next value.
  std::map<int, int> successors;
  /// See `Plan::shares_weights`.
  bool share_weights = false;
  /// Whether the graph runs on each trip of a loop. Its control flow then passes memory on too.
  bool is_in_loop = false;
  /// Overrules the cost models, and notes what they decided. It may be null.
  std::shared_ptr<Choices> choices;
  /// If set, sees each plan, nested ones too, after each pass.
  std::function<void(std::string_view pass, const Plan& plan)> observer;
};

/// In the order in which they run.
std::vector<std::string_view> pass_names();

Plan make_plan(const graph::Graph& graph, const Options& options);

/// Raises `InternalError` unless the plan keeps the rules that `plan.h` states.
void verify(const Plan& plan);
/// The same for the rules that hold after every pass.
void verify_unfinished(const Plan& plan);

}  // namespace sessile::plan
