#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/cpu_target.h"
#include "base/error.h"
#include "driver/model.h"
#include "plan/planner.h"
#include "support/child_process.h"
#include "support/temporary_directory.h"

namespace sessile::driver {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

/// Two outputs that take the same code.
graph::Graph two_negations() {
  graph::Graph graph;
  int symbols = 0;
  for (const std::string name : {"first", "second"}) {
    const graph::TensorType type = {ElementType::float32, {Expr::symbol(symbols++, name)}};
    graph.set_origin("Neg \"\xff\"");
    graph.output("minus_" + name, graph.map(Operation::negate, {graph.parameter(name, type)}));
  }
  return graph;
}

bool negates(const Model& model, int64_t size) {
  Tensor input = Tensor::zeros(ElementType::float32, {size});
  input.set(size - 1, Literal::from_double(input.type, 3));
  return model.run({input, input})[1].get(size - 1).as_double() == -3;
}

TEST(Driver, EqualKernelsCompileOnceAndThenComeFromTheCache) {
  const testing::TemporaryDirectory directory;
  const Options options = {.cache_directory = directory.path()};
  EXPECT_THAT(Model(two_negations(), options).report(),
              HasSubstr(R"("compiled_kernels":1,"cached_kernels":0)"));
  const Model cached(two_negations(), options);
  EXPECT_THAT(cached.report(), HasSubstr(R"("compiled_kernels":0,"cached_kernels":1)"));
  EXPECT_TRUE(negates(cached, 37));
}

TEST(Driver, ReportsAndProfilesFollowTheLatestRun) {
  const Model model(two_negations(), {});
  const auto floats = [](int64_t size) { return Tensor::zeros(ElementType::float32, {size}); };
  EXPECT_EQ(model.profile({floats(1001), floats(7)}).size(), 2);
  EXPECT_THAT(model.report(), HasSubstr(R"("bytes":8008,)"));
  EXPECT_THAT(model.report(), HasSubstr(R"("bytes":56,)"));
  EXPECT_THAT([&] { model.run({floats(1), Tensor::zeros(ElementType::int8, {1})}); },
              ThrowsMessage<Error>(HasSubstr("input 'second'")));
}

TEST(Driver, TheObserverSeesEachStage) {
  std::vector<std::string> stages;
  const auto observer = [&](std::string_view stage, std::string_view text) {
    if (!text.empty()) stages.emplace_back(stage);
  };
  const Model model(two_negations(), {.bf16 = true, .observer = observer});
  std::vector<std::string> expected = {"graph"};
  for (const std::string_view pass : plan::pass_names()) expected.emplace_back(pass);
  std::erase(expected, "recomputation");  // Only GPUs have it.
  expected.insert(expected.end(), {"plan", "loop", "llvm"});
  EXPECT_EQ(stages, expected);
}

TEST(Driver, BadOptionsAreRefused) {
  const std::string foreign = runnable_cpu_targets().back() == "neon" ? "sse2" : "neon";
  for (const Options& options : {Options{.target = "abacus"}, Options{.cpu_variant = foreign},
                                 Options{.threads = -1}, Options{.threads = 1 << 20}}) {
    EXPECT_THROW(Model(two_negations(), options), Error);
  }
}

TEST(Driver, AForkedChildRunsAndCompiles) {
  const Model model(two_negations(), {.threads = 2});
  ASSERT_TRUE(negates(model, 1 << 20));
  EXPECT_TRUE(testing::succeeds(testing::start_child([&] {
    return negates(model, 1 << 20) && negates(Model(two_negations(), {.threads = 2}), 1 << 20);
  })));
}

}  // namespace
}  // namespace sessile::driver
