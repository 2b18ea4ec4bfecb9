#include "backend/gpu/gpu_agreement.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "graph/interpreter.h"
#include "graph/printer.h"
#include "runtime/twins.h"
#include "support/differences.h"

namespace sessile::testing {

driver::Options test_options(const std::string& target) {
  driver::Options options;
  options.target = target;
  if (const char* wanted = std::getenv("SESSILE_TEST_PRINT")) {
    options.observer = [wanted](std::string_view stage, std::string_view text) {
      if (stage == wanted) std::cout << text << std::flush;
    };
  }
  return options;
}

int64_t largest_workspace(const runtime::Program& program) {
  int64_t largest = 0;
  for (const runtime::Arena& arena : program.arenas) {
    for (const runtime::Placement& placement : arena.placements)
      largest = std::max(largest, estimate(element_count(program.slots[placement.slot].shape)));
  }
  return largest;
}

double reported_flops(const runtime::Program& program) {
  int64_t flops = 0;
  for (const runtime::Step& step : program.steps)
    flops += estimate(std::get<runtime::Launch>(step).description.flops);
  return static_cast<double>(flops);
}

int64_t weight_bytes(const runtime::Program& program) {
  const std::vector<bool> is_kept = runtime::kept_weights(program);
  int64_t bytes = 0;
  for (size_t slot = 0; slot < is_kept.size(); ++slot)
    bytes += is_kept[slot] ? bytes_of(program.slots[slot], {}) : 0;
  return bytes;
}

void expect_agreement(const Case& tested, const runtime::Executor& executor) {
  for (const std::vector<Tensor>& inputs : tested.runs) {
    EXPECT_EQ(differences(graph::interpret(tested.graph, inputs), executor.run(inputs)), "")
        << tested.name << '\n'
        << to_string(tested.graph);
  }
}

}  // namespace sessile::testing
