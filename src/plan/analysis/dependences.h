#pragma once

// Who reads and writes each buffer, and rewrites that keep readers after their writers.

#include <functional>
#include <set>

#include "plan/ir/plan.h"

namespace sessile::plan {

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
