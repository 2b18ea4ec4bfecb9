#pragma once

// A kernel that `recomputes` reduces one row for each value of its shared variables, of which the
// last counts the rows. Its stages are:
// - some products of a short depth, each with one variable, the key. The left factor does not
// depend
//   on the key, nor the right one on the row. Each stores its plain results in a local buffer;
// - the weights, which follow from those element by element, in another local buffer;
// - a sum or maximum of the weights over the key, with no variables. Or else a sum of the weights
//   times a right factor, whose variables are the few columns of that.

#include <map>
#include <optional>

#include "plan/ir/plan.h"

namespace sessile::plan {

/// The longest depth, and the most columns. More would leave a GPU's threads too few registers.
inline constexpr int64_t kWidestRecomputation = 128;

/// The stage that stores each buffer that may be computed again. It is a product or elementwise.
using PairWriters = std::map<BufferId, const Stage*>;

/// A reduction in that form, which reads none of those buffers. It may still have more to reduce.
struct RecomputedKernel {
  /// With loads of the products' results from the buffers -1, -2 and so on.
  Scalar weights;
  std::vector<Stage> products;
  /// Null unless the weights are contracted.
  Scalar values;
  std::vector<Expr> batches;
  Expr row;
  Expr key;
  std::vector<Expr> columns;
  Stage reader;
};

std::optional<RecomputedKernel> as_recomputed(const Stage& reader, const PairWriters& writers,
                                              const Plan& plan);

/// Long keys, and any other variables of the reduction, make parts that a further kernel joins.
std::vector<Kernel> kernels_of(const RecomputedKernel& recomputed, Plan& plan);

}  // namespace sessile::plan
