// CUDA kernels against the interpreter. They run on the host's shim, and on a GPU if there is one.
// SESSILE_TEST_SEEDS and SESSILE_TEST_PRINT work as for the random graphs on a CPU.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <regex>
#include <set>

#include "backend/gpu/case_builder.h"
#include "backend/gpu/cuda/headers.h"
#include "backend/gpu/cuda_shim.h"
#include "backend/gpu/gpu_agreement.h"
#include "backend/gpu/gpu_line_cases.h"
#include "base/error.h"
#include "driver/pipeline.h"
#include "ops/elementwise.h"
#include "ops/reduction.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/nvrtc.h"
#include "support/differences.h"

namespace sessile::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;
using enum ElementType;

driver::Options options_of(const Case& tested) {
  driver::Options options = test_options("cuda");
  options.schedules = tested.schedules;
  options.gpu = tested.target;
  return options;
}

driver::CudaProgram translated(const Case& tested) {
  return driver::translate_to_cuda(tested.graph, options_of(tested), tested.target);
}

std::string reasons_of(const Case& tested) {
  std::string reasons;
  for (const auto& step : translated(tested).program.steps)
    reasons += std::get<runtime::Launch>(step).description.reason + '\n';
  return reasons;
}

std::vector<std::unique_ptr<runtime::Executor>> load_on_shim(const std::vector<Case>& cases) {
  std::vector<driver::CudaProgram> programs;
  std::vector<runtime::cuda::Kernel*> kernels;
  for (const Case& tested : cases) {
    EXPECT_NO_THROW(programs.push_back(translated(tested))) << tested.name;
    for (runtime::cuda::Kernel& kernel : programs.back().kernels) {
      EXPECT_LE(kernel.shared_bytes, tested.target.shared_bytes) << tested.name;
      kernels.push_back(&kernel);
    }
  }
  ensure(programs.size() == cases.size(), "a graph was not translated");
  compile_for_shim(kernels);
  std::vector<std::unique_ptr<runtime::Executor>> executors;
  for (auto& [program, own, functions] : programs) {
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

TEST(CudaShim, GroupsOfWarpsAgreeWithTheInterpreter) {
  const std::vector<Case> cases = group_product_cases();
  std::set<std::string> tilings;
  for (const Case& tested : cases) {
    const std::string reasons = reasons_of(tested);
    if (tested.schedules.empty()) {
      EXPECT_THAT(reasons, HasSubstr("by groups")) << tested.name;
    }
    if (reasons.find("by groups") != std::string::npos) tilings.insert(reasons);
  }
  EXPECT_GE(tilings.size(), 15);
  check_on_shim(cases);
}

TEST(CudaShim, AMissingFenceOrSignalIsNoticed) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run_without = [](int number, const char* pattern) {
    const Case tested = group_product_cases()[number];
    auto [program, kernels, functions] = translated(tested);
    kernels.at(0).code = std::regex_replace(kernels[0].code, std::regex(pattern), "");
    compile_for_shim({&kernels[0]});
    runtime::Executor(std::move(program), open_gpu(shim_driver(), kernels)).run(tested.runs[0]);
  };
  // These two have copies by threads, and stores from registers.
  EXPECT_DEATH(run_without(3, R"(publish_to_products\(\);)"), "fence.proxy.async");
  EXPECT_DEATH(run_without(4, R"(publish_to_products\(\);)"), "fence.proxy.async");
  EXPECT_DEATH(run_without(3, "signal_with<-1>.*"), "forever");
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

TEST(CudaShim, KernelsStartEarlyFromSm90On) {
  for (const int architecture : {86, 90}) {
    Case split = product_case(float32, {1, 3, 50021}, 2, gpu::typical_target(architecture));
    split.runs.resize(3, split.runs[0]);
    const int64_t before = shim_counts().early_starts;
    check_on_shim({split});
    EXPECT_EQ(shim_counts().early_starts > before, architecture == 90);
  }
}

TEST(CudaShim, AttentionStoresNoScoresAndAgreesWithTheInterpreter) {
  const std::vector<Case> cases = attention_cases();
  for (const Case& tested : cases)
    EXPECT_THAT(reasons_of(tested), HasSubstr("the scores stay on chip")) << tested.name;
  check_on_shim(cases);
}

TEST(CudaShim, AttentionByGroupsOfWarpsAgreesWithTheInterpreter) {
  const std::vector<Case> cases = group_attention_cases();
  for (const Case& tested : cases) {
    std::string code;
    for (const auto& kernel : translated(tested).kernels) code += kernel.code;
    EXPECT_NE(code.find("first_product"), std::string::npos) << tested.name;
  }
  check_on_shim(cases);
}

TEST(CudaShim, SkippingBlocksChangesNoResult) {
  const std::vector<Case> cases = skipping_cases();
  for (const Case& tested : cases)
    EXPECT_THAT(reasons_of(tested), HasSubstr("are skipped")) << tested.name;
  check_on_shim(cases);
}

TEST(CudaShim, CausalAttentionDoesLittleMoreThanHalfTheWork) {
  std::vector<Case> cases;
  for (const Masking masking : {Masking::none, Masking::added})
    cases.push_back(attention_case(bfloat16, {1, 1, 1024, 1024, 16}, masking, {90, 1}));
  std::vector<double> terms;
  for (const auto& executor : load_on_shim(cases)) {
    const int64_t before = shim_counts().tensor_core_terms;
    executor->run(cases[0].runs[0]);
    terms.push_back(static_cast<double>(shim_counts().tensor_core_terms - before));
  }
  const double reported =
      reported_flops(translated(cases[1]).program) / reported_flops(translated(cases[0]).program);
  EXPECT_LT(reported, 0.65);
  EXPECT_NEAR(terms[1] / terms[0], reported, 0.05);
}

TEST(CudaShim, GradientsOfAttentionAgreeWithTheInterpreter) {
  const std::vector<Case> cases = gradient_cases();
  for (const Case& tested : cases)
    EXPECT_THAT(reasons_of(tested), HasSubstr("computed again")) << tested.name;
  check_on_shim(cases);
}

TEST(CudaShim, RandomPairsAgreeWithTheInterpreter) {
  const std::vector<Case> cases = random_pair_cases(24);
  const auto count = [&](const char* words) {
    return std::ranges::count_if(cases, [&](const Case& tested) {
      return reasons_of(tested).find(words) != std::string::npos;
    });
  };
  EXPECT_GE(4 * count("computed again"), 3 * std::ssize(cases));
  EXPECT_GE(count("are skipped"), std::ssize(cases) / 6);
  check_on_shim(cases);
}

TEST(CudaShim, TheGradientOfCausalAttentionStoresNoScoresAndDoesLittleMoreThanHalfTheWork) {
  std::vector<Case> cases;
  for (const bool is_causal : {false, true}) {
    cases.push_back(attention_gradient_case(bfloat16, {1, 1, 1024, 1024, 16}, is_causal, {80, 1}));
    cases.back().schedules.clear();
    EXPECT_LE(largest_workspace(translated(cases.back()).program), 1024 * 16);
  }
  std::vector<double> terms;
  for (const auto& executor : load_on_shim(cases)) {
    const int64_t before = shim_counts().tensor_core_terms;
    executor->run(cases[0].runs[0]);
    terms.push_back(static_cast<double>(shim_counts().tensor_core_terms - before));
  }
  // Two products for the result, three each for queries and keys, and two for values.
  EXPECT_EQ(terms[0], 10 * 1024 * 1024 * 16);
  const double reported =
      reported_flops(translated(cases[1]).program) / reported_flops(translated(cases[0]).program);
  EXPECT_LT(reported, 0.65);
  EXPECT_NEAR(terms[1] / terms[0], reported, 0.05);
}

TEST(CudaShim, ScoresThatAreComparedWithTheirMaximumAreStored) {
  for (const bool finds_maximum : {false, true}) {
    CaseBuilder writer("nearest keys");
    const ops::Value keys = writer.input({300, 16}, float32);
    const ops::Value scores = times_transposed(writer.input({300, 16}, float32), keys);
    const ops::Value gaps = scores - reduce(Operation::maximum, scores, {1}, true);
    const ops::Value weights = finds_maximum ? cast(equal(gaps, 0.0), float32) : gaps;
    EXPECT_EQ(largest_workspace(translated(writer.finish(matrix_product(weights, keys))).program),
              finds_maximum ? 300 * 300 : 300);
  }
}

TEST(CudaShim, EncodedWeightsStaySmallAndAgreeWithTheInterpreter) {
  const std::vector<Case> cases = encoded_cases();
  for (const Case& tested : cases)
    EXPECT_THAT(reasons_of(tested), HasSubstr("the weights stay in")) << tested.name;
  EXPECT_LT(weight_bytes(translated(cases[0]).program), 1.6 * 256 * 192 / 2);
  check_on_shim(cases);
}

TEST(CudaShim, TensorCoresMultiplyBytesAndNarrowWeightsThatAreEncoded) {
  std::vector<Case> cases = byte_cases();
  cases.push_back(encoded_cases()[1]);
  const auto executors = load_on_shim(cases);
  for (size_t number = 0; number < cases.size(); ++number) {
    const int64_t before = shim_counts().tensor_core_terms;
    expect_agreement(cases[number], *executors[number]);
    EXPECT_GT(shim_counts().tensor_core_terms, before) << cases[number].name;
  }
}

TEST(CudaShim, AlternativesBySizeShareWeightsAndAgreeWithTheInterpreter) {
  const std::vector<Case> cases = alternative_cases();
  for (const Case& tested : std::span(cases).first(3))
    EXPECT_THAT(reasons_of(tested), HasSubstr(" = 1")) << tested.name;
  EXPECT_THAT(reasons_of(cases[3]), HasSubstr("split into parts"));
  EXPECT_EQ(weight_bytes(translated(cases[0]).program), 2 * 264 * 24);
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
  const int64_t launches = shim_counts().graph_launches;
  expect_agreement(gather, *executors[0]);
  EXPECT_GT(shim_counts().graph_launches, launches);
  EXPECT_THAT([&] { executors[0]->run({index(5)}); },
              ThrowsMessage<Error>(HasSubstr("index 5 is out of range")));
  expect_agreement(gather, *executors[0]);

  // The shim's memory is the host's. A resident caller's fault comes with any later call.
  const runtime::Resident resident;
  const auto later = ThrowsMessage<Error>(HasSubstr("in an earlier run"));
  const std::vector<std::function<void()>> calls{[&] { executors[0]->synchronize(); },
                                                 [&] { executors[0]->run({index(1)}); },
                                                 [&] { executors[0]->run({index(1)}, &resident); }};
  for (const auto& call : calls) {
    executors[0]->run({index(5)}, &resident);
    EXPECT_THAT(call, later);
    EXPECT_NO_THROW(call());
  }
  const runtime::Resident checking{.checks = true};
  EXPECT_THAT(
      [&] { executors[0]->run({index(5)}, &checking); },
      ThrowsMessage<Error>(::testing::AllOf(HasSubstr("index 5"), Not(HasSubstr("earlier")))));
}

TEST(CudaShim, RepeatedRunsOfResidentCallersNeitherWaitNorAllocate) {
  const Case split = product_case(float32, {1, 3, 50021}, 2, {});
  const auto executors = load_on_shim({split});
  int lent = 0;
  const auto lend = [&](ElementType type, std::span<const int64_t> shape) {
    return ++lent, Tensor::zeros(type, {shape.begin(), shape.end()}).data;
  };
  const std::vector<Tensor> expected = executors[0]->run(split.runs[0]);
  for (const runtime::Resident& resident :
       {runtime::Resident{}, runtime::Resident{lend}, runtime::Resident{.checks = true}}) {
    executors[0]->run(split.runs[0], &resident);
    const ShimCounts before = shim_counts();
    for (int run = 0; run < 3; ++run)
      EXPECT_EQ(differences(executors[0]->run(split.runs[0], &resident), expected), "");
    EXPECT_EQ(shim_counts().allocations, before.allocations);
    EXPECT_EQ(shim_counts().synchronizations, before.synchronizations);
  }
  // An output and the workspace, for each run.
  EXPECT_EQ(lent, 8);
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
  cases.push_back(attention_case(bfloat16, {8, 1, 1024, 1024, 64}, Masking::none, target));
  cases.back().schedules[plan::kEveryKey] = {{"groups", 3}};
  cases.push_back(attention_gradient_case(bfloat16, {2, 4, 512, 512, 128}, true, target));
  cases.push_back(attention_gradient_case(float32, {2, 1, 300, 300, 64}, false, target));
  cases.push_back(encoded_case(float16, 4, 32, target));
  cases.push_back(byte_cases()[0]);
  cases.back().target = target;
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
    for (const auto& kernel : translated(tested).kernels) {
      const std::string log =
          runtime::cuda::compile(kernel.code, gpu::cuda_headers(), target.architecture).log;
      EXPECT_THAT(log, HasSubstr(" 0 bytes stack frame, 0 bytes spill stores")) << tested.name;
      EXPECT_THAT(log, Not(HasSubstr("serialized"))) << tested.name;
      // A group that asks for registers which the block was not given would wait forever.
      if (kernel.code.find("keep_registers") != std::string::npos) {
        EXPECT_THAT(log,
                    HasSubstr(fmt::format("Used {} registers", 65536 / kernel.threads / 8 * 8)))
            << tested.name;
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
    expect_agreement(tested, *driver::compile(tested.graph, options_of(tested)).executor);
  }
}

INSTANTIATE_TEST_SUITE_P(Groups, CudaGpu, ::testing::ValuesIn(hardware_groups()),
                         [](const auto& group) { return group.param.name; });

}  // namespace
}  // namespace sessile::testing
