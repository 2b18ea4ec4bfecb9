// To run one seed or many by hand:
//   SESSILE_TEST_SEEDS=7 sessile_tests --gtest_filter='*RandomGraphTest*'
//   SESSILE_TEST_SEEDS=1000-9999 sessile_tests --gtest_filter='*RandomGraphTest*' --gtest_brief=1
// SESSILE_TEST_PRINT=plan also prints that stage's IR.

#include "support/random_graph.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <iostream>

#include "base/cpu_target.h"
#include "driver/model.h"
#include "graph/interpreter.h"
#include "graph/printer.h"
#include "graph/verify.h"
#include "support/differences.h"

namespace sessile::testing {
namespace {

void print_if_asked(std::string_view stage, std::string_view text) {
  const char* wanted = std::getenv("SESSILE_TEST_PRINT");  // NOLINT(concurrency-mt-unsafe)
  if (wanted != nullptr && stage == wanted) std::cout << text << '\n' << std::flush;
}

/// Copies that touch an unreadable page, so that a load from beyond that end crashes.
std::vector<Tensor> fenced(std::vector<Tensor> tensors, bool at_end) {
  const int64_t page = sysconf(_SC_PAGESIZE);
  for (Tensor& tensor : tensors) {
    const int64_t inner = (tensor.bytes() + page - 1) / page * page;
    const int64_t length = inner + (2 * page);
    auto* start = static_cast<std::byte*>(
        mmap(nullptr, length, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    EXPECT_EQ(mprotect(start + page, inner, PROT_READ | PROT_WRITE), 0);
    std::byte* place = start + page + (at_end ? inner - tensor.bytes() : 0);
    std::copy_n(tensor.data.get(), tensor.bytes(), place);
    tensor.data = {place, [=](std::byte*) { munmap(start, length); }};
  }
  return tensors;
}

class RandomGraphTest : public ::testing::TestWithParam<uint64_t> {};

TEST_P(RandomGraphTest, EveryCpuVariantAgreesWithTheInterpreter) {
  const uint64_t seed = GetParam();
  const auto [graph, runs] = random_graph(seed);
  SCOPED_TRACE("seed " + std::to_string(seed) + "\n" + to_string(graph));
  graph::verify(graph);
  std::vector<std::vector<Tensor>> expected;
  expected.reserve(runs.size());
  for (const auto& inputs : runs) expected.push_back(graph::interpret(graph, inputs));

  driver::Options options;
  options.threads = 1 + static_cast<int>(seed % 3);
  options.fuse_contractions = seed % 8 != 0;
  options.virtual_tensors = seed % 5 != 0;
  // Tiny caches and tasks send small graphs down the paths of large ones.
  options.cpu_shrinkage = std::array{1, 64, 1024}.at(seed / 3 % 3);
  options.observer = print_if_asked;
  for (const std::string& variant : runnable_cpu_targets()) {
    options.cpu_variant = variant;
    ASSERT_NO_THROW({
      const driver::Model model(graph, options);
      for (size_t run = 0; run < runs.size(); ++run) {
        ASSERT_EQ(differences(expected[run], model.run(fenced(runs[run], (seed + run) % 3 != 0))),
                  "")
            << variant << ", run " << run;
      }
    }) << variant;
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, RandomGraphTest, ::testing::ValuesIn(test_seeds(300)),
                         ::testing::PrintToStringParamName());

}  // namespace
}  // namespace sessile::testing
