// Random graphs under random schedules, and their gradients. SESSILE_TEST_SEEDS works as in
// random_graph_test.cpp.

#include <gtest/gtest.h>

#include <random>

#include "autodiff/gradient.h"
#include "driver/model.h"
#include "graph/interpreter.h"
#include "graph/printer.h"
#include "graph/verify.h"
#include "support/differences.h"
#include "support/random_movement.h"

namespace sessile::testing {
namespace {

RandomGraph graph_or_movement(uint64_t seed) {
  return seed % 2 == 0 ? random_graph(seed) : random_movement(seed);
}

void expect_agreement(const RandomGraph& tested, const driver::Model& model) {
  for (const auto& inputs : tested.runs)
    EXPECT_EQ(differences(graph::interpret(tested.graph, inputs), model.run(inputs)), "");
}

class RandomVariantTest : public ::testing::TestWithParam<uint64_t> {};

TEST_P(RandomVariantTest, AnyScheduleAgreesWithTheInterpreter) {
  const RandomGraph tested = graph_or_movement(GetParam());
  SCOPED_TRACE(to_string(tested.graph));
  std::mt19937_64 random(GetParam());
  driver::Options options;
  options.threads = 2;
  options.cpu_shrinkage = GetParam() / 2 % 2 == 0 ? 1 : 256;
  for (int round = 0; round < 3; ++round) {
    const driver::Model model(tested.graph, options);
    if (round > 0) expect_agreement(tested, model);
    for (const auto& [key, knobs] : model.knobs()) {
      for (const auto& [name, knob] : knobs) {
        const uint64_t span = (knob.most - knob.least + 1);
        options.schedules[key][name] =
            knob.least +
            static_cast<int64_t>(random() % std::min(span, uint64_t{4} << random() % 12));
      }
    }
  }
}

TEST_P(RandomVariantTest, TheGradientAgreesWithTheInterpreter) {
  auto [graph, runs] = graph_or_movement(GetParam());
  SCOPED_TRACE(to_string(graph));
  autodiff::Request request;
  for (const graph::NodeId id : graph.parameters()) {
    if (graph[id].type.element != ElementType::float32) continue;
    request.parameters.push_back(graph[id].as<graph::Parameter>()->name);
    request.gradients.push_back("d" + request.parameters.back());
  }
  for (const graph::Output& output : graph.outputs())
    request.cotangents.push_back("d" + output.name);
  // The outputs have the types and shapes that their cotangents need.
  for (std::vector<Tensor>& inputs : runs)
    std::ranges::copy(graph::interpret(graph, inputs), std::back_inserter(inputs));
  const RandomGraph gradient{autodiff::differentiate(graph, request), runs};
  graph::verify(gradient.graph);
  expect_agreement(gradient, driver::Model(gradient.graph, {}));
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomVariantTest, ::testing::ValuesIn(test_seeds(100)),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace sessile::testing
