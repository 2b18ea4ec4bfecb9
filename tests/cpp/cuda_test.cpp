// CUDA kernels against the interpreter. They run on the host's shim, and on a GPU if there is one.
// SESSILE_TEST_SEEDS and SESSILE_TEST_PRINT work as for the random graphs on a CPU.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <random>
#include <set>

#include "backend/gpu/cuda_headers.h"
#include "backend/gpu/generate.h"
#include "base/error.h"
#include "cuda_shim.h"
#include "driver/pipeline.h"
#include "graph/interpreter.h"
#include "graph/printer.h"
#include "random_movement.h"
#include "runtime/cuda/gpu.h"

namespace sessile::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::ThrowsMessage;
using enum ElementType;

struct Case : RandomGraph {
  std::string name;
  gpu::Target target;
};

driver::Options test_options() {
  driver::Options options;
  options.target = "cuda";
  if (const char* wanted = std::getenv("SESSILE_TEST_PRINT")) {
    options.observer = [wanted](std::string_view stage, std::string_view text) {
      if (stage == wanted) std::cout << text << std::flush;
    };
  }
  return options;
}

/// With few processors, small graphs get the schedules of large ones.
std::vector<Case> random_cases(uint64_t count, int64_t budget) {
  std::vector<Case> cases;
  for (const uint64_t seed : test_seeds(count)) {
    gpu::Target target = gpu::typical_target(seed % 2 == 0 ? 90 : 86);
    if (seed % 3 != 0) target.processors = 1;
    cases.push_back({random_graph(seed, budget), fmt::format("seed {}", seed), target});
  }
  return cases;
}

std::vector<Case> movement_cases(uint64_t count) {
  std::vector<Case> cases;
  for (const uint64_t seed : test_seeds(count)) {
    cases.push_back({random_movement(seed), fmt::format("seed {}", seed), {86, 1, 99 << 10}});
  }
  return cases;
}

Tensor random_tensor(ElementType type, std::vector<int64_t> shape, double scale) {
  static std::mt19937 random;
  Tensor tensor = Tensor::zeros(type, std::move(shape));
  for (int64_t position = 0; position < tensor.size(); ++position) {
    tensor.set(position, Literal::from_double(
                             type, scale * (static_cast<double>(random() % 2001) / 1000 - 1)));
  }
  return tensor;
}

/// Bits 0 and 1 of `transposes` are for the left and the right operand.
Case product_case(ElementType type, std::array<int64_t, 3> sizes, int transposes,
                  const gpu::Target& target) {
  Case result{{},
              fmt::format("{} {}x{}x{} transposes {} on sm_{}", name_of(type), sizes[0], sizes[1],
                          sizes[2], transposes, target.architecture),
              target};
  graph::Graph& graph = result.graph;
  const Shape shape(sizes.begin(), sizes.end());
  const Coordinates axes = axis_variables(shape);
  std::vector<Tensor>& inputs = result.runs.emplace_back();
  const auto operand = [&](int first, int second, bool is_transposed) {
    if (is_transposed) std::swap(first, second);
    inputs.push_back(random_tensor(type, {sizes[first], sizes[second]}, 1));
    const graph::NodeId stored =
        graph.parameter(fmt::format("x{}", inputs.size()), {type, {sizes[first], sizes[second]}});
    const graph::NodeId wide =
        graph.convert(Operation::cast, stored, is_narrow_float(type) ? float32 : type);
    return graph.view(shape, {{{}, 0, {axes[first], axes[second]}}}, {wide});
  };
  const graph::NodeId terms = graph.map(Operation::multiply, {operand(0, 2, transposes % 2 != 0),
                                                              operand(2, 1, transposes / 2 != 0)});
  graph.output("y", graph.reduce(Operation::add, terms, 1));
  return result;
}

/// Every unit and layout, with rings that wrap, tails on all sides, and split reductions.
std::vector<Case> product_cases() {
  const gpu::Target hopper{90, 1};
  const gpu::Target ampere{86, 1, 99 << 10};
  std::vector<Case> cases;
  for (int transposes = 0; transposes < 4; ++transposes) {
    const ElementType narrow = transposes % 3 == 0 ? bfloat16 : float16;
    cases.push_back(product_case(narrow, {64, 72, 392}, transposes, hopper));
    cases.push_back(product_case(narrow, {40, 24, 456}, transposes, ampere));
    cases.push_back(product_case(float32, {72, 60, 84}, transposes, hopper));
  }
  cases.push_back(product_case(bfloat16, {128, 256, 72}, 0, hopper));
  cases.push_back(product_case(bfloat16, {128, 128, 72}, 3, ampere));
  cases.push_back(product_case(float16, {67, 69, 75}, 2, hopper));
  cases.push_back(product_case(bfloat16, {5, 64, 1024}, 2, {}));
  cases.push_back(product_case(float32, {3, 20, 1536}, 0, {}));
  cases.push_back(product_case(float32, {4, 32, 2051}, 0, {}));
  cases.push_back(product_case(float16, {4, 16, 4100}, 2, {}));
  cases.push_back(product_case(float32, {1, 3, 50021}, 2, {}));
  cases.push_back(product_case(bfloat16, {1, 64, 8192}, 0, {}));
  cases.push_back(product_case(float64, {33, 35, 150}, 1, ampere));
  return cases;
}

/// Products with a bias and an activation between them.
Case chain_case(ElementType type, const Expr& rows, const std::vector<int64_t>& widths) {
  Case result{{}, fmt::format("{} chain from {}", name_of(type), widths[0]), {86, 1, 99 << 10}};
  graph::Graph& graph = result.graph;
  // Small whole numbers and halves, so that no rounding depends on the order of a sum.
  const auto exact = [&](std::vector<int64_t> shape) {
    Tensor tensor = random_tensor(type, std::move(shape), 1.9);
    for (int64_t position = 0; position < tensor.size(); ++position) {
      tensor.set(position,
                 Literal::from_double(type, std::trunc(tensor.get(position).as_double()) / 2));
    }
    return tensor;
  };
  const auto wide_view = [&](graph::NodeId node, const Shape& shape, const Coordinates& at) {
    return graph.view(shape, {{{}, 0, at}}, {graph.convert(Operation::cast, node, float32)});
  };
  result.runs = {{exact({rows.constant().value_or(150), widths[0]})}};
  graph::NodeId value = graph.parameter("x", {type, {rows, widths[0]}});
  for (size_t link = 1; link < widths.size(); ++link) {
    const Shape shape{rows, widths[link], widths[link - 1]};
    const Coordinates axes = axis_variables(shape);
    const graph::NodeId weights = graph.constant(exact({widths[link], widths[link - 1]}));
    value = graph.map(Operation::multiply, {wide_view(value, shape, {axes[0], axes[2]}),
                                            wide_view(weights, shape, {axes[1], axes[2]})});
    const graph::NodeId bias =
        wide_view(graph.constant(exact({widths[link]})), {rows, widths[link]}, {axes[1]});
    value = graph.map(Operation::add, {graph.reduce(Operation::add, value, 1), bias});
    value = graph.convert(Operation::cast, graph.map(Operation::absolute, {value}), type);
  }
  graph.output("y", value);
  return result;
}

std::vector<Case> chain_cases() {
  return {chain_case(bfloat16, 300, {16, 16, 16}), chain_case(float16, 130, {200, 24, 96, 10}),
          chain_case(bfloat16, 128, {32, 64, 128}), chain_case(float32, 140, {70, 40, 24, 64}),
          chain_case(float32, Expr::symbol(0, "rows"), {16, 32, 16})};
}

template <typename Model>
void expect_agreement(const Case& tested, const Model& model) {
  for (const std::vector<Tensor>& inputs : tested.runs) {
    EXPECT_EQ(differences(graph::interpret(tested.graph, inputs), model.run(inputs)), "")
        << tested.name << '\n'
        << to_string(tested.graph);
  }
}

std::vector<std::unique_ptr<runtime::Executor>> load_on_shim(const std::vector<Case>& cases) {
  std::vector<driver::CudaProgram> programs;
  std::vector<runtime::cuda::Kernel*> kernels;
  for (const Case& tested : cases) {
    EXPECT_NO_THROW(
        programs.push_back(driver::translate_to_cuda(tested.graph, test_options(), tested.target)))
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
           driver::translate_to_cuda(tested.graph, test_options(), target).kernels) {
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
          driver::translate_to_cuda(tested.graph, test_options(), tested.target);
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
