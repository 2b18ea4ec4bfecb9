// OpenCL kernels against the interpreter, on the default device and under Oclgrind's checks.
// SESSILE_TEST_SEEDS and SESSILE_TEST_PRINT work as for the random graphs on a CPU.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>

#include "backend/gpu/opencl_prelude.h"
#include "base/error.h"
#include "gpu_cases.h"
#include "gpu_line_cases.h"
#include "runtime/opencl/queue.h"

namespace sessile::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using enum ElementType;
namespace opencl = runtime::opencl;
using opencl::choose_device;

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
    auto& [program, own] = programs[number];
    expect_agreement(cases[number],
                     runtime::Executor(std::move(program), open_device(binary, own)));
  }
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

TEST_F(Opencl, LinesAgreeWithTheInterpreter) {
  check(long_line_cases());
  check(one_launch_cases());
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
