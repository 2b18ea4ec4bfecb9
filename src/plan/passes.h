#pragma once

#include <functional>

#include "plan/planner.h"

// The planner's passes, in the order in which `make_plan` runs them.
namespace sessile::plan {

/// Decides which tensors are stored, and gives each its stages, one to a kernel. Views and maps
/// that are read once are inlined into their readers. Coordinates are the graph's.
Plan inline_graph(const graph::Graph& graph, const Options& options);

/// Moves each elementwise stage into the stage that gives it its elements, if it reads each of
/// them once. The producer then writes through the inverse of the consumer's view.
void fuse_consumers(Plan& plan);

/// Orders each stage's variables, and the axes of every buffer that is free to follow them.
void choose_layouts(Plan& plan);

/// Joins stages that work on the same rows into kernels, and makes buffers local to them.
void group_stages(Plan& plan, const Options& options);

/// Replaces coordinates by positions, and merges the variables that this allows.
void flatten_accesses(Plan& plan);

// What the passes share.

/// Offers each kernel to those that wrote its inputs, where running the two as one keeps every
/// reader after its writers. `merge` adds the consumer to the producer, or returns false.
void merge_with_producers(
    Plan& plan, const std::function<bool(Kernel& producer, const Kernel& consumer)>& merge);

/// For each buffer, the number of stages that store to it.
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
