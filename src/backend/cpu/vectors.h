#pragma once

#include "backend/cpu/schedule.h"
#include "plan/cost/load.h"

// Vector idioms that the schedules share.
namespace sessile::cpu {

using loop::KernelBuilder;
using loop::kNoValue;
using loop::Lanes;
using loop::Value;

/// One core of the target, for the cost model.
plan::Hardware hardware_of(const CpuTarget& target);

/// How many of the stage's elements fill a vector.
int lanes_for(const plan::Stage& stage, const CpuTarget& target);
/// Fewer lanes, if the variable's extent needs no more.
int narrowed(int lanes, const Expr& variable);

/// Whether the buffer is so large that it comes from memory, and goes back there before it is read.
bool exceeds_caches(const plan::Buffer& buffer, const CpuTarget& target);

std::vector<plan::Scalar> stored_values(const plan::Stage& stage);

/// The loads and choices that are evaluated whatever any guard says.
std::vector<plan::Scalar> unguarded_leaves(const std::vector<plan::Scalar>& roots);
/// Whether every load in the scalar is contiguous along the variable, or ignores it.
bool is_contiguous(const plan::Scalar& scalar, const Expr& variable);
bool is_contiguous(const Expr& position, const Expr& variable);

/// Runs `body` on each vector of the variable, from vector number `first` on. A `compact` loop
/// masks every vector rather than repeat the body for the tail.
void vector_loop(KernelBuilder& builder, const Expr& variable, int lanes, bool compact,
                 const std::function<void(const Lanes&)>& body, Value first = kNoValue);

/// One step of a reduction. A product is fused with its sum.
Value accumulate(KernelBuilder& builder, const plan::Reduction& reduction, Value accumulator,
                 const Lanes& lanes);

/// Combines the lanes of a vector into a scalar.
Value reduce_lanes(KernelBuilder& builder, Operation operation, Value vector);
/// Lane `k` of the result combines the lanes of vector `k`. There is a vector for each lane.
Value reduce_each(KernelBuilder& builder, Operation operation, std::vector<Value> vectors);
/// Transposes a dense square of `lanes` vectors in place.
void transpose(KernelBuilder& builder, Value pointer, int lanes);

}  // namespace sessile::cpu
