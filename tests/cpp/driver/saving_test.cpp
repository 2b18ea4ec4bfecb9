#include "driver/saving.h"

#include <gtest/gtest.h>

#include "base/cpu_target.h"
#include "graph/interpreter.h"
#include "runtime/saved/code.h"
#include "support/differences.h"
#include "support/random_graph.h"

namespace sessile {
namespace {

using runtime::Container;

TEST(Saving, RandomGraphsComeBackByTheirCodeAndByTheirNodes) {
  for (const uint64_t seed : testing::test_seeds(40)) {
    SCOPED_TRACE(seed);
    const auto [graph, runs] = testing::random_graph(seed, 20'000);
    std::string bytes;
    driver::save(graph, {}, "settings", false, [&](std::string_view part) { bytes += part; });
    const Container container = Container::from_bytes(bytes);
    EXPECT_EQ(driver::settings_of(container), "settings");
    const graph::Graph restored = driver::graph_of(container);
    const std::optional<driver::Model> model = driver::model_of(container, 2);
    if (!model) FAIL() << "the code is not used";
    for (const std::vector<Tensor>& inputs : runs) {
      const std::vector<Tensor> expected = graph::interpret(graph, inputs);
      EXPECT_EQ(testing::differences(expected, graph::interpret(restored, inputs)), "");
      EXPECT_EQ(testing::differences(expected, model->run(inputs)), "");
    }
  }
}

TEST(Saving, CodeForAnotherCpuIsNeverChosen) {
  const std::string triple = cpu_target(runnable_cpu_targets()[0]).triple;
  const auto chosen = [](const std::vector<runtime::Code>& all) {
    runtime::Sections sections;
    runtime::Blobs blobs;
    for (const runtime::Code& code : all) add_code(code, sections, blobs);
    std::string bytes;
    write_container(sections, blobs, [&](std::string_view part) { bytes += part; });
    const Container container = Container::from_bytes(bytes);
    const std::optional<runtime::Code> code = find_code(container);
    // What the compiler can do better, it does again.
    EXPECT_FALSE(driver::model_of(container, 1));
    return code ? code->variant : "none";
  };
  const runtime::Code newer{"newer", triple, "+sse2,+invented"};
  const runtime::Code foreign{"foreign", "riscv64-unknown-linux-gnu", ""};
  EXPECT_EQ(chosen({newer, foreign}), "none");
  EXPECT_EQ(chosen({newer, foreign, {"plain", triple, ""}}), "plain");
}

}  // namespace
}  // namespace sessile
