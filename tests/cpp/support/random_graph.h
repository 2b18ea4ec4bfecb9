#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "graph/graph.h"

namespace sessile::testing {

struct RandomGraph {
  graph::Graph graph;
  /// The inputs of each run. A graph with open dimensions has runs of different sizes.
  std::vector<std::vector<Tensor>> runs;
};

/// The same on every machine. No value has more than about `budget` elements or terms. Floats stay
/// near one, and no step is discontinuous in a rounded value, so that one tolerance fits all.
RandomGraph random_graph(uint64_t seed, int64_t budget = 200'000);

/// [0, count), unless the variable SESSILE_TEST_SEEDS names a seed ("7") or a range ("100-900").
std::vector<uint64_t> test_seeds(uint64_t count);

}  // namespace sessile::testing
