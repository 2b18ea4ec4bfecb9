// CUDA kernels against the interpreter. They run on the host's shim, and on a GPU if there is one.
// SESSILE_TEST_SEEDS and SESSILE_TEST_PRINT work as for the random graphs on a CPU.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <set>

#include "backend/gpu/cuda_headers.h"
#include "backend/gpu/generate.h"
#include "base/error.h"
#include "cuda_shim.h"
#include "driver/pipeline.h"
#include "gpu_cases.h"
#include "gpu_line_cases.h"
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

/// Batches of `(x[:, 8:] @ y.T + bias) @ y`, where x and y have `padding` more columns.
Case strided_products(ElementType type, int64_t padding) {
  Case result{{}, fmt::format("strided {}", name_of(type))};
  graph::Graph& graph = result.graph;
  std::vector<Tensor> inputs;
  const auto input = [&](const std::vector<int64_t>& shape) {
    // Whole numbers, so that no rounding depends on the order of a sum.
    Tensor& tensor = inputs.emplace_back(random_tensor(type, shape, 2.9));
    for (int64_t position = 0; position < tensor.size(); ++position)
      tensor.set(position,
                 Literal::from_double(type, std::trunc(tensor.get(position).as_double())));
    return graph.parameter(fmt::format("x{}", inputs.size()), {type, {shape.begin(), shape.end()}});
  };
  const Shape shape{3, 10, 24, 24};
  const Coordinates at = axis_variables(shape);
  const auto wide = [&](graph::NodeId node, const Shape& whole, const Coordinates& place) {
    return graph.view(whole, {{{}, 0, place}}, {graph.convert(Operation::cast, node, float32)});
  };
  const auto sum = [&](graph::NodeId left, graph::NodeId right) {
    return graph.reduce(Operation::add, graph.map(Operation::multiply, {left, right}), 1);
  };
  const graph::NodeId x = input({3, 10, 32 + padding});
  const graph::NodeId y = input({3, 24, 24 + padding});
  const graph::NodeId bias = wide(input({24}), {3, 10, 24}, {at[2]});
  const graph::NodeId first =
      sum(wide(x, shape, {at[0], at[1], at[3] + 8}), wide(y, shape, {at[0], at[2], at[3]}));
  const graph::NodeId middle =
      graph.convert(Operation::cast, graph.map(Operation::add, {first, bias}), type);
  graph.output(
      "z", sum(wide(middle, shape, {at[0], at[1], at[3]}), wide(y, shape, {at[0], at[3], at[2]})));
  graph.output("middle", middle);
  // The later runs replay a graph.
  result.runs.assign(3, inputs);
  result.target.library = gpu::LibraryUse::always;
  return result;
}

std::vector<Case> library_cases() {
  std::vector<Case> cases{strided_products(bfloat16, 8), strided_products(float32, 4)};
  for (int transposes = 0; transposes < 4; ++transposes)
    cases.push_back(product_case(float16, {16, 24, 40}, transposes, cases[0].target));
  return cases;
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
      expect_agreement(tested,
                       runtime::Executor(std::move(program),
                                         open_gpu(api, kernels, runtime::cuda::installed_blas())));
    }
  }
};

TEST_F(CudaGpu, RandomGraphsAgreeWithTheInterpreter) { check(random_cases(100, 1'000'000)); }

TEST_F(CudaGpu, RandomMovementAgreesWithTheInterpreter) { check(movement_cases(40)); }

TEST_F(CudaGpu, ProductsAgreeWithTheInterpreter) { check(product_cases()); }

TEST_F(CudaGpu, LongLinesAgreeWithTheInterpreter) { check(long_line_cases()); }

TEST_F(CudaGpu, SharedLaunchesAgreeWithTheInterpreter) { check(one_launch_cases()); }

TEST_F(CudaGpu, LibraryCallsAgreeWithTheInterpreter) {
  if (runtime::cuda::installed_blas() == nullptr) GTEST_SKIP() << "needs cuBLASLt";
  check(library_cases());
}

TEST_F(CudaGpu, ChainsAgreeWithTheInterpreter) { check(chain_cases()); }

TEST_F(CudaGpu, AttentionAgreesWithTheInterpreter) { check(attention_cases()); }

}  // namespace
}  // namespace sessile::testing
