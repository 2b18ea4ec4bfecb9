#pragma once

#include "graph/graph.h"

namespace sessile::plan {
struct Plan;
}

namespace sessile::driver {

/// What a run cannot avoid, however it is scheduled. Branches and loops are left out.
struct LeastWork {
  Expr flops;  ///< Of products and convolutions, computed directly.
  Expr bytes;  ///< Of the inputs, weights and outputs that it touches, each once.
};

LeastWork least_work(const graph::Graph& graph, const plan::Plan& plan);

}  // namespace sessile::driver
