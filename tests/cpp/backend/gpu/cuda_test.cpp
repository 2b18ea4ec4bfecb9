// CUDA kernels against the interpreter. They run on the host's shim, and on a GPU if there is one.
// SESSILE_TEST_SEEDS and SESSILE_TEST_PRINT work as for the random graphs on a CPU.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <regex>
#include <set>

#include "backend/gpu/cuda/headers.h"
#include "backend/gpu/cuda_shim.h"
#include "backend/gpu/gpu_agreement.h"
#include "backend/gpu/gpu_line_cases.h"
#include "base/error.h"
#include "driver/pipeline.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/nvrtc.h"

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
    executors.push_back(std::make_unique<runtime::Executor>(
        std::move(program), open_gpu(shim_driver(), own, &shim_blas())));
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

TEST(CudaShim, WgmmaSeesOnlyWritesThatAreFencedBetweenTheirEndAndABarrier) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  // Rows of 72 elements are staged by `cp.async`, and rows of 75 through registers.
  const auto run_edited = [](int64_t depth, const char* replacement) {
    const Case tested = product_case(bfloat16, {64, 64, depth}, 2, {90, 1});
    auto [program, kernels] = driver::translate_to_cuda(tested.graph, {}, tested.target);
    const std::regex steps(
        R"((await_copies<\d>\(\);)\s*(publish_to_products\(\);)\s*(__syncthreads\(\);))");
    ASSERT_TRUE(std::regex_search(kernels.at(0).code, steps));
    kernels[0].code = std::regex_replace(kernels[0].code, steps, replacement);
    compile_for_shim({&kernels[0]});
    expect_agreement(tested,
                     runtime::Executor(std::move(program), open_gpu(shim_driver(), kernels)));
  };
  run_edited(72, "$1 $2 $3");
  run_edited(75, "$1 $2 $3");
  for (const char* misplaced : {"$1 $3", "$2 $1 $3", "$1 $3 $2"})
    EXPECT_DEATH(run_edited(72, misplaced), "fence.proxy.async") << misplaced;
  EXPECT_DEATH(run_edited(75, "$1 $3"), "fence.proxy.async");
}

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

TEST(CudaShim, LongLinesAgreeWithTheInterpreter) { check_on_shim(long_line_cases()); }

TEST(CudaShim, SmallKernelsShareLaunchesAndAgreeWithTheInterpreter) {
  const std::vector<Case> cases = one_launch_cases();
  for (const Case& tested : cases) {
    EXPECT_EQ(driver::translate_to_cuda(tested.graph, {}, tested.target).program.steps.size(), 1)
        << tested.name;
  }
  check_on_shim(cases);
}

int count_library_calls(const Case& tested) {
  driver::Options options;
  options.fuse_contractions = false;
  const auto [program, kernels] = driver::translate_to_cuda(tested.graph, options, tested.target);
  return static_cast<int>(std::ranges::count_if(program.steps, [&](const runtime::Step& step) {
    const auto& launch = std::get<runtime::Launch>(step);
    const bool is_call = kernels[launch.kernel].product.has_value();
    EXPECT_EQ(launch.description.reason.find("cuBLASLt") != std::string::npos, is_call);
    return is_call;
  }));
}

TEST(CudaShim, LibraryCallsAreReportedAndAgreeWithTheInterpreter) {
  const std::vector<Case> cases = library_cases();
  for (const Case& tested : cases)
    EXPECT_EQ(count_library_calls(tested), tested.graph.outputs().size()) << tested.name;
  check_on_shim(cases);
}

TEST(CudaShim, TheLibraryTakesOnlyAlignedLargeProductsWhenAsked) {
  EXPECT_EQ(count_library_calls(strided_products(bfloat16, 3)), 0);
  Case large = product_case(bfloat16, {1024, 1024, 1024}, 0, {});
  EXPECT_EQ(count_library_calls(large), 0);
  large.target.library = gpu::LibraryUse::where_faster;
  EXPECT_EQ(count_library_calls(large), 1);
  EXPECT_EQ(count_library_calls(product_case(bfloat16, {16, 1024, 1024}, 0, large.target)), 0);
}

TEST(CudaShim, KernelsOverlapInGraphsOnlyWhenAsked) {
  for (const bool overlaps : {false, true}) {
    Case split = product_case(float32, {1, 3, 50021}, 2, {.overlaps_kernels = overlaps});
    split.runs.resize(3, split.runs[0]);
    const int edges = shim_overlapping_edges();
    check_on_shim({split});
    EXPECT_EQ(shim_overlapping_edges() > edges, overlaps);
  }
}

TEST(CudaShim, AttentionStoresNoScoresAndAgreesWithTheInterpreter) {
  const std::vector<Case> cases = attention_cases();
  for (const Case& tested : cases) {
    std::string reasons;
    for (const auto& step :
         driver::translate_to_cuda(tested.graph, {}, tested.target).program.steps)
      reasons += std::get<runtime::Launch>(step).description.reason;
    EXPECT_THAT(reasons, HasSubstr("the scores stay on chip")) << tested.name;
  }
  check_on_shim(cases);
}

TEST(CudaShim, RoundsToTf32OnlyOnRequest) {
  std::vector<Case> cases(2, product_case(float32, {32, 32, 32}, 0, {}));
  cases[1].target.allows_tf32 = true;
  const auto executors = load_on_shim(cases);
  const std::vector<Tensor>& inputs = cases[0].runs[0];
  expect_agreement(cases[0], *executors[0]);
  EXPECT_NE(differences(executors[0]->run(inputs), executors[1]->run(inputs)), "");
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
  gpu::Target tf32 = target;
  tf32.allows_tf32 = true;
  std::vector<Case> cases{product_case(float32, {2048, 2048, 256}, 2, tf32),
                          chain_case(bfloat16, 1 << 14, {64, 64, 64})};
  cases.back().target = target;
  for (const AttentionSizes& sizes :
       {AttentionSizes{8, 8, 1024, 1024, 64}, {2, 4, 200, 200, 128}, {8, 4, 1, 4096, 128}}) {
    cases.push_back(attention_case(bfloat16, sizes, Masking::causal, target));
  }
  cases.push_back(attention_case(float32, {8, 1, 197, 197, 64}, Masking::none, target));
  for (const ElementType type : {bfloat16, float32}) {
    for (const auto& [sizes, transposes] :
         {std::pair<std::array<int64_t, 3>, int>{{2048, 2048, 512}, 0},
          {{2040, 2056, 520}, 2},
          {{16, 1024, 1024}, 2}}) {
      cases.push_back(product_case(type, sizes, transposes, target));
    }
  }
  for (const Case& tested : cases) {
    for (const auto& kernel :
         driver::translate_to_cuda(tested.graph, test_options("cuda"), tested.target).kernels) {
      const std::string log =
          runtime::cuda::compile(kernel.code, gpu::cuda_headers(), target.architecture).log;
      EXPECT_THAT(log, HasSubstr(" 0 bytes stack frame, 0 bytes spill stores")) << tested.name;
      EXPECT_THAT(log, Not(HasSubstr("serialized"))) << tested.name;
    }
  }
}

TEST_P(Nvrtc, BuildsRandomGraphs) {
  gpu::Target target = gpu::typical_target(GetParam());
  std::set<std::string> sources;
  for (const Case& tested : random_cases(20, 100'000)) {
    target.overlaps_kernels = !target.overlaps_kernels;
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

class CudaGpu : public ::testing::TestWithParam<CaseGroup> {
  void SetUp() override {
    try {
      runtime::cuda::installed_driver();
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }
};

TEST_P(CudaGpu, AgreesWithTheInterpreter) {
  for (const Case& tested : GetParam().make()) {
    if (tested.target.library != gpu::LibraryUse::never && !runtime::cuda::installed_blas())
      GTEST_SKIP() << "needs cuBLASLt";
    driver::Options options = test_options("cuda");
    options.gpu = tested.target;
    expect_agreement(tested, *driver::compile(tested.graph, options).executor);
  }
}

INSTANTIATE_TEST_SUITE_P(Groups, CudaGpu, ::testing::ValuesIn(hardware_groups()),
                         [](const auto& group) { return group.param.name; });

}  // namespace
}  // namespace sessile::testing
