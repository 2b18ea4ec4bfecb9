#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "driver/model.h"
#include "runtime/executor.h"

namespace sessile::driver {

/// What a compilation did, for reports.
struct Statistics {
  std::string target;
  std::string variant;
  int threads = 1;
  int compiled_kernels = 0;
  int cached_kernels = 0;
  std::vector<std::pair<std::string, double>> seconds;  ///< By stage, in order.
};

struct Compiled {
  std::unique_ptr<runtime::Executor> executor;
  Statistics statistics;
};

Compiled compile(const graph::Graph& graph, const Options& options);

}  // namespace sessile::driver
