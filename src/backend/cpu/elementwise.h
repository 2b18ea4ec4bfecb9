#pragma once

#include "backend/cpu/vectors.h"

namespace sessile::cpu {

/// The variable whose values go into the lanes of a vector, when there is no reduction.
Expr lane_variable(const plan::Stage& stage);

/// A second variable that the accesses which are not contiguous along `along` are contiguous along.
std::optional<Expr> crossing_variable(const plan::Stage& stage, const Expr& along);

/// Gives the value of `ScalarKind::reduced` for the current values of the variables.
using ReducedSource = std::function<Value(const Lanes&)>;

/// Runs the stage's stores, with vectors along `along`. It ignores the stage's reduction.
void emit_elementwise(KernelBuilder& builder, const plan::Stage& stage, const Expr& along,
                      const CpuTarget& target, const ReducedSource& reduced = {});

}  // namespace sessile::cpu
