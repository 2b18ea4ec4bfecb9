// CUDA kernels against the interpreter. They run on the host's shim, and on a GPU if there is one.
// SESSILE_TEST_SEEDS and SESSILE_TEST_PRINT work as for the random graphs on a CPU.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>

#include "backend/gpu/cuda_headers.h"
#include "backend/gpu/generate.h"
#include "base/error.h"
#include "cuda_shim.h"
#include "driver/pipeline.h"
#include "gpu_cases.h"
#include "runtime/cuda/gpu.h"

namespace sessile::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;
using enum ElementType;

std::vector<std::unique_ptr<runtime::Executor>> load_on_shim(const std::vector<Case>& cases) {
  std::vector<driver::CudaProgram> programs;
  std::vector<runtime::cuda::Kernel*> kernels;
  for (const Case& tested : cases) {
    EXPECT_NO_THROW(programs.push_back(
        driver::translate_to_cuda(tested.graph, test_options("cuda"), tested.target)))
        << tested.name;
    for (runtime::cuda::Kernel& kernel : programs.back().kernels) {
      EXPECT_LE(kernel.shared_bytes, tested.target.shared_bytes) << tested.name;
      kernels.push_back(&kernel);
    }
  }
  ensure(programs.size() == cases.size(), "a graph was not translated");
  compile_for_shim(kernels);
  std::vector<std::unique_ptr<runtime::Executor>> executors;
  for (auto& [program, own] : programs) {
    executors.push_back(
        std::make_unique<runtime::Executor>(std::move(program), open_gpu(shim_driver(), own)));
  }
  return executors;
}

void check_on_shim(const std::vector<Case>& cases) {
  const auto executors = load_on_shim(cases);
  for (size_t number = 0; number < cases.size(); ++number)
    expect_agreement(cases[number], *executors[number]);
}

TEST(CudaShim, RandomGraphsAgreeWithTheInterpreter) { check_on_shim(random_cases(120, 100'000)); }

TEST(CudaShim, RandomMovementAgreesWithTheInterpreter) { check_on_shim(movement_cases(40)); }

TEST(CudaShim, ProductsAgreeWithTheInterpreter) { check_on_shim(product_cases()); }

TEST(CudaShim, ChainsAreOneKernelAndAgreeWithTheInterpreter) {
  const std::vector<Case> cases = chain_cases();
  for (const Case& tested : cases) {
    driver::Options options;
    EXPECT_EQ(driver::translate_to_cuda(tested.graph, options, tested.target).program.steps.size(),
              1)
        << tested.name;
    options.fuse_contractions = false;
    EXPECT_GT(driver::translate_to_cuda(tested.graph, options, tested.target).program.steps.size(),
              1)
        << tested.name;
  }
  check_on_shim(cases);
}

TEST(CudaShim, ReplaysGraphsAndReportsFaults) {
  Case gather;
  graph::Graph& graph = gather.graph;
  const graph::NodeId table =
      graph.map(Operation::checked_index, {graph.parameter("at", {int64, {}}), graph.index({}, 5)});
  graph.output("y", graph.view({}, {{{}, 0, {Expr::lookup(1, 0, 5)}}},
                               {graph.constant(random_tensor(float32, {5}, 1)), table}));
  const auto index = [](int64_t value) {
    return Tensor::scalar(Literal::from_integer(int64, value));
  };
  gather.runs = {{index(1)}, {index(-1)}, {index(3)}};
  const auto executors = load_on_shim({gather});
  const int launches = shim_graph_launches();
  expect_agreement(gather, *executors[0]);
  EXPECT_GT(shim_graph_launches(), launches);
  EXPECT_THAT([&] { executors[0]->run({index(5)}); },
              ThrowsMessage<Error>(HasSubstr("index 5 is out of range")));
  expect_agreement(gather, *executors[0]);
}

TEST(CudaShim, SaysWhenMemoryRunsOut) {
  EXPECT_THAT([] { open_gpu(shim_driver(), {})->allocate(int64_t{1} << 40); },
              ThrowsMessage<Error>(HasSubstr("too little free memory")));
}

class Nvrtc : public ::testing::TestWithParam<int> {
  void SetUp() override {
    try {
      runtime::cuda::nvrtc_version();
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }
};

TEST_P(Nvrtc, BuildsProductsWithoutSpills) {
  const gpu::Target target = gpu::typical_target(GetParam());
  for (const ElementType type : {bfloat16, float32}) {
    for (const auto& [sizes, transposes] :
         {std::pair<std::array<int64_t, 3>, int>{{2048, 2048, 512}, 0},
          {{2040, 2056, 520}, 2},
          {{16, 1024, 1024}, 2}}) {
      const Case tested = product_case(type, sizes, transposes, target);
      for (const auto& kernel :
           driver::translate_to_cuda(tested.graph, test_options("cuda"), target).kernels) {
        const std::string log =
            runtime::cuda::compile(kernel.code, gpu::cuda_headers(), target.architecture).log;
        EXPECT_THAT(log, HasSubstr(" 0 bytes stack frame, 0 bytes spill stores")) << tested.name;
        EXPECT_THAT(log, Not(HasSubstr("serialized"))) << tested.name;
      }
    }
  }
}

TEST_P(Nvrtc, BuildsRandomGraphs) {
  const gpu::Target target = gpu::typical_target(GetParam());
  std::set<std::string> sources;
  for (const Case& tested : random_cases(20, 100'000)) {
    for (const auto& kernel : driver::translate_to_cuda(tested.graph, {}, target).kernels)
      sources.insert(kernel.code);
  }
  std::string all;
  for (const std::string& source : sources) all += source;
  EXPECT_THAT(runtime::cuda::compile(all, gpu::cuda_headers(), target.architecture).cubin,
              ::testing::StartsWith("\x7f"
                                    "ELF"));
}

INSTANTIATE_TEST_SUITE_P(Architectures, Nvrtc, ::testing::Values(80, 90),
                         ::testing::PrintToStringParamName());

class CudaGpu : public ::testing::Test {
 protected:
  void SetUp() override {
    try {
      runtime::cuda::installed_driver();
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }

  /// Runs the schedules of the cases' own targets, which any GPU of that generation or later can.
  static void check(const std::vector<Case>& cases) {
    const runtime::cuda::DriverApi& api = runtime::cuda::installed_driver();
    const runtime::cuda::GpuDescription real = describe_gpus(api).at(0);
    for (const Case& tested : cases) {
      if (tested.target.has_group_products() && real.architecture != 90) continue;
      auto [program, kernels] =
          driver::translate_to_cuda(tested.graph, test_options("cuda"), tested.target);
      gpu::generate_cubins(kernels, real.architecture, DiskCache(""), 1);
      expect_agreement(tested, runtime::Executor(std::move(program), open_gpu(api, kernels)));
    }
  }
};

TEST_F(CudaGpu, RandomGraphsAgreeWithTheInterpreter) { check(random_cases(100, 1'000'000)); }

TEST_F(CudaGpu, RandomMovementAgreesWithTheInterpreter) { check(movement_cases(40)); }

TEST_F(CudaGpu, ProductsAgreeWithTheInterpreter) { check(product_cases()); }

TEST_F(CudaGpu, ChainsAgreeWithTheInterpreter) { check(chain_cases()); }

}  // namespace
}  // namespace sessile::testing
