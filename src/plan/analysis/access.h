#pragma once

#include "plan/ir/plan.h"

// How stages walk through memory, for cost models. Nothing here decides what is legal.
namespace sessile::plan {

/// The position of a load's element, before or after the plan is flattened.
Expr position_of(const Scalar& load, const Plan& plan);

/// How many elements the first step of the variable moves, for typical sizes.
int64_t typical_stride(const Expr& position, const Expr& variable);

/// The typical number of values that the variables take together.
int64_t typical_count(const std::vector<Expr>& variables);

/// Those of the variables that the scalar depends on.
std::vector<Expr> variables_in(const Scalar& scalar, const std::vector<Expr>& variables);

/// Whether a shared variable changes the scalar, as it does all that lies in a local buffer.
bool varies_with(const Scalar& scalar, const Expr& shared, const Plan& plan);
/// The kernel's variables that are free in one of its stages.
std::vector<Expr> outer_variables(const Kernel& kernel, const Stage& stage);

/// The stage's variables, then those of its reduction.
std::vector<Expr> all_variables(const Stage& stage);

/// The typical number of elements in the buffers that it loads from.
int64_t source_size(const Scalar& scalar, const Plan& plan);

/// The operand of a cast to a wider type, or else the scalar itself.
const Scalar& without_widening(const Scalar& scalar);

/// Whether it loads from nothing but constants and prepared buffers, and uses no symbols.
bool is_known_before_running(const Scalar& scalar, const Plan& plan);

/// Whether the reduction, rather than the last variable, is what runs along memory.
bool reduces_along_memory(const Stage& stage, const Plan& plan);

}  // namespace sessile::plan
