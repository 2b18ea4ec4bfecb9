#pragma once

#include <functional>
#include <set>

#include "plan/planner.h"

// The planner's passes, in the order in which `make_plan` runs them.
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
void choose_virtual_tensors(Plan& plan);

/// Puts outputs into the donated inputs that they start as a copy of, where no later reader needs
/// the old elements.
void donate_inputs(Plan& plan, const std::vector<int>& donated);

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
void split_long_reductions(Plan& plan);

/// Cuts a large product and the window that reads it into overlapping bands, which can be grouped.
void overlap_windows(Plan& plan, const Options& options);

/// Orders each stage's variables, and the axes of every buffer that is free to follow them.
void choose_layouts(Plan& plan);

/// Gives products of quantised tensors 16-bit operands and integer sums.
void narrow_quantized_products(Plan& plan);

/// Joins stages that work on the same rows into kernels, and makes buffers local to them.
void group_stages(Plan& plan, const Options& options);

/// Makes the softmax between two contractions an online one, where its rows are long.
void stream_softmaxes(Plan& plan);

/// Replaces coordinates by positions, and merges the variables that this allows.
void flatten_accesses(Plan& plan);

/// Reorders kernels if that lowers the peak of live workspace.
void order_for_memory(Plan& plan);

// What the passes share.

/// Deciding a guard or narrowing an operand can leave a stored tensor without readers.
void remove_unread_stores(Plan& plan);

/// A kernel counts as reading the buffers that it updates.
std::set<BufferId> reads_of(const Kernel& kernel);
std::set<BufferId> updates_of(const Kernel& kernel);

/// Replaces the coordinates of every load and store of a buffer, and the buffer itself.
using Relocation = std::function<Coordinates(const Coordinates&)>;
void relocate(Stage& stage, BufferId from, BufferId to, const Relocation& relocation);
/// The expressions, which are in terms of axis variables, at the given coordinates.
Coordinates at_coordinates(const Coordinates& expressions, const Coordinates& coordinates);

/// Offers each kernel to those that wrote its inputs, where running the two as one keeps every
/// reader after its writers. `merge` adds the consumer to the producer, or returns false.
void merge_with_producers(
    Plan& plan, const std::function<bool(Kernel& producer, const Kernel& consumer)>& merge);

/// For each buffer, the number of stages that store to it. A donated input counts as one.
std::vector<int> count_writers(const Plan& plan);
/// For each buffer, the number of steps that read it.
std::vector<int> count_readers(const Plan& plan);
/// The buffers that are read as dense tensors: lookup tables and operands of control flow.
std::vector<bool> find_dense_buffers(const Plan& plan);

/// Solves `coordinates == values` for all variables in `coordinates`, if that is one to one.
std::optional<Substitution> invert(const Coordinates& coordinates, const Shape& shape,
                                   const Coordinates& values);

bool is_preparation(const Kernel& kernel, const Plan& plan);

}  // namespace sessile::plan
