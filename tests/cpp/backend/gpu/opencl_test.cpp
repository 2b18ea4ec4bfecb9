// OpenCL kernels against the interpreter, on the default device and under Oclgrind's checks.
// SESSILE_TEST_SEEDS and SESSILE_TEST_PRINT work as for the random graphs on a CPU.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <iostream>

#include "backend/gpu/gpu_agreement.h"
#include "backend/gpu/gpu_line_cases.h"
#include "backend/gpu/opencl/prelude.h"
#include "backend/gpu/opencl/printer.h"
#include "backend/gpu/schedule/schedule.h"
#include "base/error.h"
#include "driver/lowering.h"
#include "runtime/opencl/queue.h"

namespace sessile::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using enum ElementType;
namespace opencl = runtime::opencl;
using opencl::choose_device;

constexpr const char* kPocl = "/etc/OpenCL/vendors/pocl.icd";
constexpr const char* kOclgrind = "/usr/lib/oclgrind/liboclgrind-rt-icd.so";

opencl::Binary build(const std::vector<opencl::Kernel>& kernels) {
  return build(choose_device(opencl::installed_devices(), "opencl"), gpu::opencl_prelude(), kernels,
               DiskCache(""));
}

driver::OpenclProgram translate(const Case& tested,
                                int most_threads = gpu::kOpenclTarget.most_threads) {
  gpu::Target target = gpu::kOpenclTarget;
  target.processors = tested.target.processors;
  target.most_threads = most_threads;
  driver::Options options = test_options("opencl");
  options.schedules = tested.schedules;
  return driver::translate_to_opencl(tested.graph, options, target);
}

/// Every other case gets the smallest work-groups that a device may have.
void check(const std::vector<Case>& cases) {
  std::vector<driver::OpenclProgram> programs;
  std::vector<opencl::Kernel> kernels;
  for (const Case& tested : cases) {
    const int most_threads = gpu::kFewestThreads << (tested.name.back() % 2);
    for (const opencl::Kernel& kernel :
         programs.emplace_back(translate(tested, most_threads)).kernels) {
      EXPECT_LE(kernel.threads, most_threads) << tested.name;
      EXPECT_LE(kernel.local_bytes, gpu::kOpenclTarget.shared_bytes) << tested.name;
      kernels.push_back(kernel);
    }
  }
  const opencl::Binary binary = build(kernels);
  for (size_t number = 0; number < cases.size(); ++number) {
    auto& [program, own, functions] = programs[number];
    expect_agreement(cases[number],
                     runtime::Executor(std::move(program), open_device(binary, own)));
  }
}

int64_t count_parameters(const opencl::Kernel& kernel) {
  const std::string_view rest =
      std::string_view(kernel.source).substr(kernel.source.find(kernel.name));
  return 1 + std::ranges::count(rest.substr(0, rest.find(')')), ',');
}

std::vector<Case> narrow_chain_cases() {
  return {chain_case(float32, 140, {24, 16, 10}),
          chain_case(float32, Expr::symbol(0, "rows"), {16, 16, 16})};
}

class Opencl : public ::testing::Test {
  void SetUp() override {
    try {
      choose_device(opencl::installed_devices(), "opencl");
    } catch (const Error& error) {
      GTEST_SKIP() << error.what();
    }
  }
};

TEST_F(Opencl, RandomGraphsAgreeWithTheInterpreter) { check(random_cases(30, 100'000)); }

TEST_F(Opencl, RandomMovementAgreesWithTheInterpreter) { check(movement_cases(10)); }

TEST_F(Opencl, ProductsAgreeWithTheInterpreter) { check(product_cases()); }

TEST_F(Opencl, ChainsAgreeWithTheInterpreter) {
  for (const Case& tested : narrow_chain_cases())
    EXPECT_EQ(translate(tested).program.steps.size(), 1);
  check(narrow_chain_cases());
  check(chain_cases());
}

TEST_F(Opencl, AttentionAgreesWithTheInterpreter) { check(attention_cases()); }

TEST_F(Opencl, SkippingBlocksChangesNoResult) {
  check(skipping_cases());
  const auto flops = [](Masking masking) {
    return reported_flops(
        translate(attention_case(float32, {1, 1, 1024, 1024, 64}, masking, {.processors = 1}))
            .program);
  };
  EXPECT_LT(flops(Masking::causal), 0.65 * flops(Masking::none));
}

TEST_F(Opencl, GradientsOfAttentionAgreeWithTheInterpreter) {
  check(gradient_cases());
  const auto program = [](bool is_causal) {
    Case tested =
        attention_gradient_case(float32, {1, 1, 1024, 1024, 64}, is_causal, {.processors = 1});
    tested.schedules.clear();
    return translate(tested).program;
  };
  EXPECT_LT(reported_flops(program(true)), 0.65 * reported_flops(program(false)));
  EXPECT_LE(largest_workspace(program(true)), 1024 * 64);
}

TEST_F(Opencl, RandomPairsAgreeWithTheInterpreter) { check(random_pair_cases(6)); }

TEST_F(Opencl, QuantisedProductsAgreeWithTheInterpreter) {
  EXPECT_LT(weight_bytes(translate(encoded_cases()[0]).program), 1.6 * 256 * 192 / 2);
  check(encoded_cases());
  check(byte_cases());
}

TEST_F(Opencl, AlternativesBySizeAgreeWithTheInterpreter) { check(alternative_cases()); }

TEST_F(Opencl, OpenIndicesHave32BitsUntilTheyAreTooLarge) {
  const Case tested = alternative_cases()[1];
  const driver::OpenclProgram translated = translate(tested);
  for (const runtime::Step& step : translated.program.steps) {
    const auto& launch = std::get<runtime::Launch>(step);
    const int bound = translated.functions[launch.kernel].bound_scalar;
    if (launch.scalars.empty()) continue;
    ASSERT_GE(bound, 0) << launch.description.reason;
    EXPECT_EQ(translated.kernels[launch.kernel].source.find("const long"), std::string::npos);
    // Each touches every row of the input or of the output.
    EXPECT_GE(evaluate(launch.scalars[bound], std::vector<int64_t>{1 << 27}), int64_t{24} << 27);
  }
  driver::Options options = test_options("opencl");
  options.gpu = {.processors = 4, .largest_narrow_index = 100'000};
  expect_agreement(tested, *driver::compile(tested.graph, options).executor);
}

TEST_F(Opencl, LinesAgreeWithTheInterpreter) {
  check(long_line_cases());
  check(one_launch_cases());
}

/// One stage that reads all of the inputs. Open ones each add a size to its parameters.
Case wide_case(int inputs, bool are_open) {
  Case result{{}, fmt::format("{} inputs", inputs)};
  graph::Graph& graph = result.graph;
  std::vector<Tensor>& run = result.runs.emplace_back();
  const Shape shape{5, 3};
  const Coordinates axes = axis_variables(shape);
  std::vector<graph::NodeId> terms;
  for (int number = 0; number < inputs; ++number) {
    const std::string name = fmt::format("x{}", number);
    const Expr width = are_open ? Expr::symbol(number, name, {3, 99}) : Expr(3);
    run.push_back(random_tensor(float32, {5, are_open ? 3 + number % 4 : 3}, 1));
    terms.push_back(graph.parameter(name, {float32, {5, width}}));
    if (are_open) terms.back() = graph.view(shape, {{{}, 0, axes}}, {terms.back()});
  }
  for (size_t next = 0; next + 1 < terms.size(); next += 2)
    terms.push_back(graph.map(Operation::subtract, {terms[next], terms[next + 1]}));
  graph.output("y", terms.back());
  return result;
}

TEST_F(Opencl, ParametersFitTheKibibyteThatIsPromised) {
  const std::vector<Case> cases{wide_case(50, true), wide_case(90, false)};
  for (const Case& tested : cases) {
    const std::vector<opencl::Kernel> kernels = translate(tested).kernels;
    EXPECT_TRUE(std::ranges::any_of(kernels, &opencl::Kernel::has_table)) << tested.name;
    for (const opencl::Kernel& kernel : kernels) EXPECT_LE(count_parameters(kernel), 128);
  }
  check(cases);
}

TEST_F(Opencl, BuffersBeyondThoseParametersAreCopiedInAndOut) {
  constexpr int kBuffers = 200;
  plan::Plan plan;
  const Expr position = plan::fresh_variable(7);
  plan::Stage stage;
  stage.variables = {position};
  for (int number = 0; number < kBuffers; number += 2) {
    const plan::BufferId from = plan.add({int64, {7}, plan::Storage::input, "from"});
    const plan::BufferId to = plan.add({int64, {7}, plan::Storage::output, "to"});
    plan.inputs.push_back(from);
    plan.outputs.push_back(to);
    stage.stores.push_back({to, {position}, plan::make_load(int64, from, {6 - position})});
  }
  plan.steps.emplace_back(plan::Kernel{{}, {stage}});
  driver::Lowered lowered = driver::lower_plan(plan, [](const auto& kernel, const auto& owner) {
    return gpu::lower(kernel, owner, gpu::kOpenclTarget);
  });
  const std::vector kernels{gpu::print_opencl(lowered.functions.at(0), gpu::kOpenclTarget)};
  EXPECT_EQ(kernels[0].is_written.size(), kBuffers);
  EXPECT_LE(count_parameters(kernels[0]), 128);
  std::vector<Tensor> inputs;
  for (int number = 0; number < kBuffers / 2; ++number)
    inputs.push_back(random_tensor(int64, {7}, 1000));
  const std::vector<Tensor> outputs =
      runtime::Executor(std::move(lowered.program), open_device(build(kernels), kernels))
          .run(inputs);
  for (size_t element = 0; element < 7 * inputs.size(); ++element)
    EXPECT_EQ(outputs[element / 7].get(element % 7), inputs[element / 7].get(6 - element % 7));
}

TEST(OpenclDevices, WorkGroupsShrinkToWhatTheBuiltKernelsAllow) {
  if (!std::filesystem::exists(kPocl)) GTEST_SKIP() << "needs PoCL";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  // The device claims more than its kernels then get.
  const auto run = [](const char* limit) {
    setenv("OCL_ICD_VENDORS", kPocl, 1);
    setenv("POCL_MAX_WORK_GROUP_SIZE", limit, 1);
    opencl::DeviceDescription device = opencl::installed_devices().at(0);
    device.most_threads = 256;
    const Case tested = product_case(float32, {1, 3, 50021}, 2, {.processors = 1});
    EXPECT_EQ(translate(tested).kernels.at(0).threads, 256);
    try {
      expect_agreement(
          tested,
          *driver::compile_for_opencl(tested.graph, {.gpu = tested.target}, device).executor);
    } catch (const Error& error) {
      std::cerr << error.what();
    }
    std::_Exit(::testing::Test::HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(run("128"), ::testing::ExitedWithCode(0), "^$");
  EXPECT_EXIT(run("64"), ::testing::ExitedWithCode(0), "work-groups of 128 items.*allows it 64");
}

TEST_F(Opencl, TheCompilersComplaintIsShown) {
  EXPECT_THAT([] { build({{"broken", "__kernel void broken() { missing = 1; }"}}); },
              ThrowsMessage<Error>(HasSubstr("missing")));
}

TEST(OpenclDevices, TheDefaultIsTheFirstGpu) {
  const std::vector<opencl::DeviceDescription> devices{
      {.name = "cpu"}, {.name = "first", .is_gpu = true}, {.name = "second", .is_gpu = true}};
  EXPECT_EQ(choose_device(devices, "opencl").name, "first");
  EXPECT_EQ(choose_device(devices, "opencl:0").name, "cpu");
  EXPECT_EQ(choose_device(devices, "opencl:2").name, "second");
  EXPECT_EQ(choose_device({devices[0]}, "opencl").name, "cpu");
  for (const char* target :
       {"opencl:3", "opencl:", "opencl:-1", "opencl:1x", "opencl:99999999999999999999"}) {
    EXPECT_THAT([&] { choose_device(devices, target); },
                ThrowsMessage<Error>(HasSubstr("'opencl:2' (second)")));
  }
}

TEST(OpenclDevices, MissingFloat64IsNamed) {
  gpu::Target target = gpu::kOpenclTarget;
  target.has_float64 = false;
  const auto translate = [&](ElementType type) {
    driver::translate_to_opencl(product_case(type, {4, 4, 4}, 0, target).graph, {}, target);
  };
  EXPECT_NO_THROW(translate(float32));
  EXPECT_THAT([&] { translate(float64); }, ThrowsMessage<Error>(HasSubstr("float64")));
}

/// The loader reads its settings once, so each test runs in a new process. Oclgrind reports on
/// standard error.
class Oclgrind : public ::testing::Test {
 protected:
  void SetUp() override {
    if (!std::filesystem::exists(kOclgrind)) GTEST_SKIP() << kOclgrind << " is not installed";
    GTEST_FLAG_SET(death_test_style, "threadsafe");
  }

  static void expect_report(const std::function<void()>& body, const char* pattern) {
    const auto run = [&] {
      setenv("OCL_ICD_VENDORS", kOclgrind, 1);
      for (const char* name : {"OCLGRIND_DATA_RACES", "OCLGRIND_CHECK_API"}) setenv(name, "1", 1);
      setenv("OCLGRIND_MAX_ERRORS", "5", 1);
      // Its optimiser makes instructions that its simulator lacks.
      setenv("OCLGRIND_BUILD_OPTIONS", "-cl-opt-disable", 1);
      EXPECT_EQ(opencl::installed_devices().at(0).platform, "Oclgrind");
      body();
      std::_Exit(HasFailure() ? 1 : 0);
    };
    EXPECT_EXIT(run(), ::testing::ExitedWithCode(0), pattern);
  }

  static void expect_clean(const std::function<std::vector<Case>()>& cases) {
    // Its compiler ignores -w, and a random graph may compare a value with itself.
    expect_report([&] { check(cases()); }, "^([0-9]+ warnings? generated.\n)?$");
  }
};

TEST_F(Oclgrind, ReportsARaceAndAnOverrun) {
  const auto run = [] {
    const std::vector<opencl::Kernel> kernels{
        {"bad",
         "__kernel void bad(__global int* a, long b) { a[get_local_id(0) / 2] = get_local_id(0); }",
         3}};
    const auto device = open_device(build(kernels), kernels);
    const runtime::Memory memory = device->allocate(4);
    runtime::Sequence sequence{{{.tasks = 1, .buffers = {memory.get()}}}};
    device->make_queue()->launch(sequence);
  };
  expect_report(run, "Invalid write.*data race");
}

TEST_F(Oclgrind, RandomGraphsAreClean) {
  expect_clean([] { return random_cases(30, 3000); });
}

TEST_F(Oclgrind, RandomMovementIsClean) {
  expect_clean([] { return movement_cases(10); });
}

TEST_F(Oclgrind, SkippedBlocksAndQuantisedProductsAreClean) {
  expect_clean([] {
    const gpu::Target small{.processors = 1};
    Case encoded = encoded_case(float32, 4, 32, small);
    encoded.runs.resize(3);
    return std::vector{attention_case(float32, {1, 1, 70, 200, 8, true}, Masking::added, small),
                       encoded, byte_cases()[2]};
  });
}

TEST_F(Oclgrind, GradientsOfAttentionAreClean) {
  expect_clean([] {
    return std::vector{
        attention_gradient_case(float32, {1, 2, 35, 100, 8}, true, {.processors = 1}),
        gradient_cases()[4]};
  });
}

TEST_F(Oclgrind, ProductsAreClean) {
  expect_clean([] {
    const gpu::Target small{.processors = 1};
    std::vector<Case> cases = narrow_chain_cases();
    for (int transposes = 0; transposes < 4; ++transposes) {
      cases.push_back(
          product_case(transposes % 3 == 0 ? float32 : bfloat16, {20, 36, 100}, transposes, small));
    }
    cases.push_back(product_case(float16, {3, 20, 515}, 0, {}));
    cases.push_back(product_case(float32, {1, 3, 5003}, 2, {}));
    cases.push_back(product_case(float32, {1, 64, 512}, 0, {}));
    cases.push_back(attention_case(float32, {1, 2, 20, 70, 16}, Masking::causal, small));
    return cases;
  });
}

}  // namespace
}  // namespace sessile::testing
