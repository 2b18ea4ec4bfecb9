#pragma once

// What the small kernels that bound a kernel's keys have in common.

#include "backend/gpu/schedule/accesses.h"
#include "plan/ir/arithmetic.h"

namespace sessile::gpu {

/// With fewer, the launches that check the operands cost more than skipping saves.
inline constexpr int64_t kFewestSkippingSteps = 6;
inline constexpr int64_t kLinesInCheck = 64;

inline std::vector<Expr> with(std::vector<Expr> variables, const Expr& last) {
  variables.push_back(last);
  return plan::without_constants(std::move(variables));
}

inline Expr position_of(const std::vector<Expr>& variables) {
  return flatten(variables, extents_of(variables));
}

inline plan::Scalar select_index(const plan::Scalar& condition, const Expr& inside,
                                 const Expr& outside) {
  return plan::apply(Operation::select,
                     {condition, plan::make_index(inside), plan::make_index(outside)});
}

/// The value at one line of a part. Past the end, the last line is repeated.
plan::Scalar in_part(const plan::Scalar& value, const Expr& line, const Expr& part,
                     const Expr& within);

/// Writes reductions whose results go to new buffers.
struct Reducer {
  plan::Plan& plan;
  const plan::Stage& whole;
  plan::Storage storage;

  /// Gives a load of the results.
  plan::Scalar add(std::vector<plan::Kernel>& kernels, const std::vector<Expr>& variables,
                   plan::Reduction reduction) const;
  /// Whether all magnitudes are below the limit, in each piece of `length` of the operand's lines.
  plan::Scalar is_below(std::vector<plan::Kernel>& kernels, const plan::Scalar& operand,
                        const std::vector<Expr>& batches, const Expr& line, const Expr& piece,
                        int64_t length, std::vector<Expr> others, double limit) const;
};

/// For a table with an entry for each tile of so many rows: the entry of a row's tile.
Expr bound_in(const plan::Scalar& table, const Expr& tile, const Expr& row, int rows,
              const Expr& keys, plan::Plan& plan);
/// Whether it is such an entry.
bool is_bound(const Expr& value, const plan::Plan& plan);

}  // namespace sessile::gpu
