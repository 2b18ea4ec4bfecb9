// SESSILE_TEST_SEEDS and SESSILE_TEST_PRINT work as in random_graph_test.cpp.

#include "support/random_movement.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "base/cpu_target.h"
#include "driver/model.h"
#include "graph/interpreter.h"
#include "graph/printer.h"
#include "support/differences.h"

namespace sessile::testing {
namespace {

std::vector<Tensor> copies_of(const std::vector<Tensor>& tensors) {
  std::vector<Tensor> copies;
  for (const Tensor& tensor : tensors) copies.push_back(tensor.copy());
  return copies;
}

bool have_same_bytes(const Tensor& left, const Tensor& right) {
  return std::equal(left.data.get(), left.data.get() + left.bytes(), right.data.get());
}

class RandomMovementTest : public ::testing::TestWithParam<uint64_t> {};

TEST_P(RandomMovementTest, AgreesWithTheInterpreterAndWritesOnlyDonatedInputs) {
  const uint64_t seed = GetParam();
  const auto [graph, runs] = random_movement(seed);
  SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + to_string(graph));
  std::vector<std::vector<Tensor>> expected;
  expected.reserve(runs.size());
  for (const auto& inputs : runs) expected.push_back(graph::interpret(graph, inputs));

  const std::vector<std::string> variants = runnable_cpu_targets();
  driver::Options options;
  options.cpu_variant = variants[seed % variants.size()];
  options.threads = 1 + static_cast<int>(seed / 3 % 3);
  // Most seeds donate all inputs, and the others every second one, or none.
  const int stride = seed % 5 == 0 ? 2 : 1;
  for (int input = 0; seed % 7 != 0 && input < std::ssize(runs[0]); input += stride) {
    options.donated.push_back(input);
  }
  if (const char* wanted = std::getenv("SESSILE_TEST_PRINT")) {  // NOLINT(concurrency-mt-unsafe)
    options.observer = [wanted](std::string_view stage, std::string_view text) {
      if (stage == wanted) std::cout << text << '\n' << std::flush;
    };
  }
  for (const bool is_on : {true, false}) {
    SCOPED_TRACE(is_on ? "with virtual tensors" : "without virtual tensors");
    options.virtual_tensors = is_on;
    std::optional<driver::Model> model;
    ASSERT_NO_THROW(model.emplace(graph, options));
    for (size_t run = 0; run < runs.size(); ++run) {
      const std::vector<Tensor> inputs = copies_of(runs[run]);
      ASSERT_EQ(differences(expected[run], model->run(inputs)), "") << "run " << run;
      for (int input = 0; input < std::ssize(inputs); ++input) {
        ASSERT_TRUE(std::ranges::count(options.donated, input) != 0 ||
                    have_same_bytes(inputs[input], runs[run][input]))
            << "run " << run << " wrote input " << input;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomMovementTest, ::testing::ValuesIn(test_seeds(200)),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace sessile::testing
