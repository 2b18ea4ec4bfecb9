#pragma once

#include "plan/cost/model.h"
#include "plan/planner.h"

// The planner's passes, in the order of the table in planner.cpp.
namespace sessile::plan {

struct Inlined {
  Plan plan;
  /// The buffer of each node of the graph, or -1.
  std::vector<BufferId> stored;
};

/// Decides which tensors are stored, and gives each its stages, one to a kernel. Views and maps
/// that are read once are inlined into their readers. Coordinates are the graph's.
Inlined inline_graph(const graph::Graph& graph, const Options& options);

/// Removes the copies that are left, where the cost model finds that it pays.
void choose_virtual_tensors(Plan& plan, const Hardware& hardware);

/// Puts outputs into the donated inputs that they start as a copy of, where no later reader needs
/// the old elements.
void donate_inputs(Plan& plan, const Options& options);

/// Cuts copies and reductions where they switch tensors, and variables where they are divided.
void split_stages(Plan& plan);

/// Moves each elementwise stage into the stage that gives it its elements, if it reads each of
/// them once. The producer then writes through the inverse of the consumer's view.
void fuse_consumers(Plan& plan, const Options& options);

/// Cuts a contraction into one for each slice that its readers take, so that they can be fused too.
/// Returns whether it cut any.
bool split_sliced_buffers(Plan& plan, const Options& options);

/// Lists the virtual tensors, and gives each remaining copy its reason.
void describe_movement(Plan& plan, const graph::Graph& graph, const std::vector<BufferId>& stored,
                       const Options& options);

/// Stores a padded operand with its padding, where a long sum runs across the border.
void copy_padded_operands(Plan& plan);

/// Reduces long rows in two steps, to give every worker a part.
void split_long_reductions(Plan& plan, const Hardware& hardware);

/// Cuts a large product and the window that reads it into overlapping bands, which can be grouped.
void overlap_windows(Plan& plan, const Hardware& hardware);

/// Orders each stage's variables, and the axes of every buffer that is free to follow them.
void choose_layouts(Plan& plan);

/// Gives products of quantised tensors narrow operands and integer sums, and keeps quantised
/// tensors in bytes.
void narrow_quantized_products(Plan& plan, const Options& options);

/// Gives convolutions with small windows Winograd's forms, for the sizes at which those win.
void apply_winograd(Plan& plan, const CostModel& model);

/// Keeps quantised weights in their own width, for products that decode them.
void encode_weights(Plan& plan, const Options& options);

/// Halves the float32 weights of products, and the other operand where that is faster.
void round_to_bfloat16(Plan& plan, const Options& options);

/// Where a tensor has an element for each pair of two long lists, as attention's scores and their
/// gradient do, has each reduction that reads it compute it again.
void recompute_pairs(Plan& plan);

/// Joins stages that work on the same rows into kernels, and makes buffers local to them.
void group_stages(Plan& plan, const Options& options, const CostModel& model);

/// Gives a reduction of open length a second form in two steps, for where it is long.
void split_open_reductions(Plan& plan, const CostModel& model);

/// Makes the softmax between two contractions an online one, where its rows are long.
void stream_softmaxes(Plan& plan, const Hardware& hardware);

/// Replaces coordinates by positions, and merges the variables that this allows.
void flatten_accesses(Plan& plan);

/// Reorders kernels if that lowers the peak of live workspace.
void order_for_memory(Plan& plan);

/// Computes the next value of an input in its place, where each element follows from the old one
/// there, and nothing reads the input later. No pass may move a stage after this.
void overwrite_inputs(Plan& plan, const Options& options);

}  // namespace sessile::plan
