#include "runtime/executor.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstring>
#include <fstream>
#include <thread>

#include "base/mapped_file.h"
#include "plan/memory/placement.h"
#include "runtime/calls.h"
#include "runtime/host/device.h"
#include "runtime/recycler.h"
#include "support/temporary_directory.h"

namespace sessile::runtime {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using Numbers = std::vector<int64_t>;
constexpr ElementType kInteger = ElementType::int64;

// Kernels on int64, with a task for each element of the first buffer.
enum Kernel : uint8_t { kAdd, kRepeatFirst, kGather, kIsBelow };

int64_t& at(std::byte* buffer, int64_t position) {
  return reinterpret_cast<int64_t*>(buffer)[position];
}

HostKernels kernels() {
  using Buffers = std::byte* const*;
  return {{[](Buffers buffers, const int64_t*, int64_t task, std::byte* scratch, FaultRecord*) {
             at(scratch, 0) = at(buffers[1], task);
             at(buffers[0], task) = at(scratch, 0) + at(buffers[2], task);
           },
           [](Buffers buffers, const int64_t*, int64_t task, std::byte*, FaultRecord*) {
             at(buffers[0], task) = at(buffers[1], 0);
           },
           [](Buffers buffers, const int64_t* sizes, int64_t task, std::byte*, FaultRecord* fault) {
             const int64_t index = at(buffers[2], task);
             if (index >= sizes[0]) *fault = {1, index, sizes[0]};
             at(buffers[0], task) = at(buffers[1], index < sizes[0] ? index : 0);
           },
           [](Buffers buffers, const int64_t* limits, int64_t, std::byte*, FaultRecord*) {
             *buffers[0] = static_cast<std::byte>(at(buffers[1], 0) < limits[0]);
           }}};
}

/// The host's device, counting what is asked of it. It may claim to have memory of its own.
class CountingDevice : public Device {
 public:
  explicit CountingDevice(bool is_host) : is_host_(is_host) {}

  bool is_host() const override { return is_host_; }
  Memory allocate(int64_t bytes) override {
    const Memory memory = host_->allocate(bytes);
    std::memset(memory.get(), 0x55, bytes);
    ++allocations;
    *live_bytes += bytes;
    return {memory.get(), [memory, bytes, live = live_bytes](std::byte*) { *live -= bytes; }};
  }
  std::unique_ptr<Queue> make_queue() override { return std::make_unique<CountingQueue>(*this); }

  std::atomic<int> allocations = 0;
  std::atomic<int> recordings = 0;
  std::shared_ptr<std::atomic<int64_t>> live_bytes = std::make_shared<std::atomic<int64_t>>(0);

 private:
  struct Replay : Recording {
    Sequence sequence;
  };

  struct CountingQueue : Queue {
    explicit CountingQueue(CountingDevice& owner) : device(owner) {}

    void upload(std::byte* to, const std::byte* from, int64_t bytes) override {
      host->upload(to, from, bytes);
    }
    void download(std::byte* to, const std::byte* from, int64_t bytes) override {
      host->download(to, from, bytes);
    }
    void copy(std::byte* to, const std::byte* from, int64_t bytes) override {
      host->copy(to, from, bytes);
    }
    void launch(Sequence& sequence) override {
      if (!sequence.recording) {
        auto replay = std::make_unique<Replay>();
        replay->sequence.calls = sequence.calls;
        sequence.recording = std::move(replay);
        ++device.recordings;
      }
      host->launch(static_cast<Replay&>(*sequence.recording).sequence);
    }
    std::optional<Fault> wait() override { return host->wait(); }

    CountingDevice& device;
    std::unique_ptr<Queue> host = device.host_->make_queue();
  };

  bool is_host_;
  std::shared_ptr<Device> host_ = make_host_device(kernels(), ThreadPool::shared(2));
};

Tensor vector_of(const Numbers& numbers) {
  Tensor tensor = Tensor::zeros(kInteger, {std::ssize(numbers)});
  for (int64_t position = 0; position < tensor.size(); ++position) {
    at(tensor.data.get(), position) = numbers[position];
  }
  return tensor;
}

Tensor scalar_of(int64_t value, ElementType type = kInteger) {
  return Tensor::scalar(Literal::from_integer(type, value));
}

Numbers numbers_of(const Tensor& tensor) {
  const auto* first = reinterpret_cast<const int64_t*>(tensor.data.get());
  return {first, first + tensor.size()};
}

SlotId add_slot(Program& program, Storage storage, Shape shape, ElementType type = kInteger) {
  const auto slot = static_cast<SlotId>(program.slots.size());
  program.slots.push_back({type, std::move(shape), storage, "t" + std::to_string(slot)});
  if (storage == Storage::input) program.inputs.push_back(slot);
  if (storage == Storage::output) program.outputs.push_back(slot);
  return slot;
}

/// Adds a launch that writes a new slot.
SlotId compute(Program& program, Kernel kernel, Storage storage, const Shape& shape,
               std::vector<SlotId> slots, std::vector<Expr> scalars = {}) {
  const SlotId result =
      add_slot(program, storage, shape, kernel == kIsBelow ? ElementType::boolean : kInteger);
  slots.insert(slots.begin(), result);
  Launch launch{
      kernel, slots, std::move(scalars), element_count(shape), 8, {"launch", {"Node 'n'"}}};
  launch.read_only.assign(slots.begin() + 1, slots.end());
  if (storage == Storage::prepared) {
    program.preparation.push_back(std::move(launch));
  } else {
    program.steps.emplace_back(std::move(launch));
  }
  return result;
}

std::string error_of(const Executor& executor, const std::vector<Tensor>& inputs) {
  try {
    executor.run(inputs);
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

TEST(WavesTest, OnlyCallsThatMeetInMemoryWait) {
  // Slot 4 lies where slot 0 did.
  const std::vector<Span> spans = {{0, 8}, {8, 16}, {16, 24}, {24, 32}, {4, 8}};
  const auto launch = [](SlotId result, SlotId operand) {
    return Launch{.slots = {result, operand}, .read_only = {operand}};
  };
  const std::vector<Launch> launches = {launch(1, 0), launch(0, 1), launch(2, 0), launch(4, 3),
                                        launch(1, 2), launch(2, 3), launch(1, 2)};
  std::vector<const Launch*> pointers;
  std::vector<Call> calls;
  for (const Launch& each : launches) {
    pointers.push_back(&each);
    calls.push_back({.tasks = calls.size() == 1 ? 0 : 1});
  }
  find_waits(calls, pointers, spans);
  std::vector<bool> waits;
  for (const Call& call : calls) {
    if (call.tasks > 0) waits.push_back(call.waits);
  }
  EXPECT_THAT(waits, ElementsAre(true, false, true, false, true, true));
}

class Executors : public ::testing::TestWithParam<bool> {
 protected:
  Executor load(Program program) {
    plan::place(program);
    return {std::move(program), device};
  }

  /// 2 x + y
  Program sum_program() const {
    Program program;
    const SlotId x = add_slot(program, Storage::input, {size});
    const SlotId y = add_slot(program, Storage::input, {size});
    const SlotId twice = compute(program, kAdd, Storage::workspace, {size}, {x, x});
    compute(program, kAdd, Storage::output, {size}, {twice, y});
    return program;
  }

  std::shared_ptr<CountingDevice> device = std::make_shared<CountingDevice>(GetParam());
  Expr size = Expr::symbol(0, "size");
};
INSTANTIATE_TEST_SUITE_P(Devices, Executors, ::testing::Bool(),
                         [](const auto& is_host) { return is_host.param ? "host" : "separate"; });

TEST_P(Executors, RunAnySizeAndOutputsStayTheCallers) {
  std::vector<Tensor> outputs;
  const Numbers sizes = {3, 3, 0, 1, 50'000, 3};
  {
    const Executor executor = load(sum_program());
    for (int64_t count : sizes) {
      const Tensor input = vector_of(Numbers(count, std::ssize(outputs)));
      outputs.push_back(executor.run({input, input})[0]);
    }
    EXPECT_THAT(executor.latest_symbols(), ElementsAre(3));
  }
  for (size_t run = 0; run < sizes.size(); ++run) {
    EXPECT_EQ(numbers_of(outputs[run]), Numbers(sizes[run], 3 * run));
  }
}

TEST_P(Executors, BadInputsAreNamedAndDoNoHarm) {
  Program program = sum_program();
  program.requirements.push_back({4 - size, "the table is too short"});
  const Executor executor = load(program);
  const Tensor good = vector_of({1, 2});
  EXPECT_EQ(error_of(executor, {good}), "expected 2 inputs, found 1");
  EXPECT_EQ(error_of(executor, {good, Tensor::zeros(ElementType::float32, {2})}),
            "input 't1': expected type int64, found float32");
  EXPECT_EQ(error_of(executor, {Tensor::zeros(kInteger, {2, 1}), good}),
            "input 't0': expected shape [size] of rank 1, found [2, 1] of rank 2");
  EXPECT_EQ(error_of(executor, {good, vector_of({1, 2, 3})}),
            "input 't1': expected shape [size], found [3], where size is 2");
  const Tensor too_long = vector_of(Numbers(5));
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_EQ(error_of(executor, {too_long, too_long}), "the table is too short, where size is 5");
  }
  EXPECT_THAT(numbers_of(executor.run({good, good})[0]), ElementsAre(3, 6));
}

TEST_P(Executors, ASizeOutsideItsSymbolsRangeIsRefused) {
  size = Expr::symbol(0, "size", {1, 8});
  EXPECT_EQ(error_of(load(sum_program()), {vector_of({}), vector_of({})}),
            "input 't0': expected shape [size] with size from 1 to 8, found [0]");
}

TEST_P(Executors, AFaultNamesItsOriginIndexAndExtent) {
  Program program;
  const SlotId table = add_slot(program, Storage::input, {size});
  const SlotId indices = add_slot(program, Storage::input, {2});
  compute(program, kGather, Storage::output, {2}, {table, indices}, {size});
  const Executor executor = load(program);
  EXPECT_EQ(error_of(executor, {vector_of({5, 6, 7}), vector_of({0, 9})}),
            "Node 'n': index 9 is out of range for an axis of size 3");
  EXPECT_THAT(numbers_of(executor.run({vector_of({5, 6, 7}), vector_of({2, 0})})[0]),
              ElementsAre(7, 5));
}

TEST_P(Executors, RepeatedRunsNeitherAllocateNorRecord) {
  const Executor executor = load(sum_program());
  const Tensor input = vector_of(Numbers(1000, 1));
  executor.run({input, input});
  const int allocations = device->allocations;
  for (int run = 0; run < 10; ++run) executor.run({input, input});
  EXPECT_EQ(device->allocations, allocations);
  EXPECT_EQ(device->recordings, 1);
  EXPECT_THAT(executor.profile({input, input}), ElementsAre(::testing::Gt(0), ::testing::Gt(0)));
}

TEST_P(Executors, MemoryIsBoundedOverManyShapesAndHeldOutputs) {
  const Executor executor = load(sum_program());
  std::vector<Tensor> held;
  for (int64_t count = 1; count <= 1000; ++count) {
    const Tensor input = vector_of(Numbers(count * 7 % 1000));
    held.push_back(executor.run({input, input})[0]);
  }
  held.clear();
  EXPECT_LE(*device->live_bytes, 8 * with_headroom(8000));
}

TEST_P(Executors, ManyThreadsRunAtOnce) {
  const Executor executor = load(sum_program());
  std::vector<std::jthread> threads;
  for (int64_t thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      for (int64_t run = 0; run < 500; ++run) {
        const Tensor input = vector_of(Numbers(100 + run % 3, thread));
        ASSERT_EQ(numbers_of(executor.run({input, input})[0]), Numbers(input.size(), 3 * thread));
      }
    });
  }
}

TEST_P(Executors, OnlyWeightsThatRunsReadAreKept) {
  constexpr int64_t kCount = 1024;
  Program program;
  const SlotId packed_away = add_slot(program, Storage::constant, {kCount});
  const SlotId kept = add_slot(program, Storage::constant, {kCount});
  program.slots[packed_away].constant = vector_of(Numbers(kCount, 1));
  program.slots[kept].constant = vector_of(Numbers(kCount, 10));
  const std::array<std::weak_ptr<std::byte>, 2> sources = {program.slots[packed_away].constant.data,
                                                           program.slots[kept].constant.data};
  const SlotId half = compute(program, kAdd, Storage::prepared, {kCount}, {packed_away, kept});
  const SlotId whole = compute(program, kAdd, Storage::prepared, {kCount}, {half, half});
  compute(program, kAdd, Storage::output, {kCount}, {whole, kept});
  const Executor executor = load(std::move(program));
  EXPECT_TRUE(sources[0].expired() && sources[1].expired());
  EXPECT_EQ(*device->live_bytes, 2 * kCount * 8);
  EXPECT_EQ(numbers_of(executor.run({})[0]), Numbers(kCount, 32));
}

TEST_P(Executors, ASizeMayComeFromAValue) {
  const Expr found = Expr::symbol(0, "found", {0, 100});
  Program program;
  const SlotId count = add_slot(program, Storage::input, {});
  program.steps.emplace_back(ReadExtent{found, count, "Range"});
  const SlotId filled = compute(program, kRepeatFirst, Storage::workspace, {found}, {count});
  compute(program, kAdd, Storage::output, {found}, {filled, filled});
  program.requirements.push_back({50 - found, "too many"});
  const Executor executor = load(program);
  for (int64_t value : {2, 0, 50, 2}) {
    EXPECT_EQ(numbers_of(executor.run({scalar_of(value)})[0]), Numbers(value, 2 * value));
  }
  EXPECT_EQ(error_of(executor, {scalar_of(-1)}), "Range: expected a value from 0 to 100, found -1");
  EXPECT_EQ(error_of(executor, {scalar_of(51)}), "too many, where found is 51");
}

TEST_P(Executors, TooManyElementsAreAnError) {
  Program program;
  const SlotId count = add_slot(program, Storage::input, {});
  program.steps.emplace_back(ReadExtent{size, count, "Range"});
  add_slot(program, Storage::output, {size, size, size});
  EXPECT_THAT(error_of(load(program), {scalar_of(int64_t{1} << 30)}), HasSubstr("the limit"));
}

TEST_P(Executors, BranchesMayGiveDifferentShapes) {
  const auto arm = [&](const Expr& count) {
    auto nested = std::make_shared<Program>();
    const SlotId argument = add_slot(*nested, Storage::input, {size});
    const SlotId twice = compute(*nested, kAdd, Storage::workspace, {size}, {argument, argument});
    compute(*nested, kRepeatFirst, Storage::output, {count}, {twice});
    return nested;
  };
  const Expr given = Expr::symbol(1, "given");
  Program program;
  const SlotId condition = add_slot(program, Storage::input, {}, ElementType::boolean);
  const SlotId value = add_slot(program, Storage::input, {size});
  const SlotId result = add_slot(program, Storage::result, {given});
  program.steps.emplace_back(Branch{arm(1), arm(size + 1), {condition, value}, {result}});
  compute(program, kAdd, Storage::output, {given}, {result, result});
  const Executor executor = load(program);
  const auto run = [&](bool holds, const Numbers& numbers) {
    return numbers_of(
        executor.run({scalar_of(holds, ElementType::boolean), vector_of(numbers)})[0]);
  };
  EXPECT_THAT(run(true, {1, 0}), ElementsAre(4));
  EXPECT_THAT(run(false, {2, 0}), ElementsAre(8, 8, 8));
  EXPECT_THAT(run(false, {3}), ElementsAre(12, 12));
}

TEST_P(Executors, LoopsCarryGrowingValuesAndStack) {
  // Each trip doubles the value and makes it one longer. The fifth is the last.
  const Expr length = Expr::symbol(1, "length");
  auto body = std::make_shared<Program>();
  const SlotId trip = add_slot(*body, Storage::input, {});
  const SlotId carried = add_slot(*body, Storage::input, {length});
  compute(*body, kIsBelow, Storage::output, {}, {trip}, {4});
  const SlotId twice = compute(*body, kAdd, Storage::workspace, {length}, {carried, carried});
  compute(*body, kRepeatFirst, Storage::output, {length + 1}, {twice});
  compute(*body, kRepeatFirst, Storage::output, {2}, {trip});

  const Expr last_length = Expr::symbol(2, "last_length");
  const Expr trips = Expr::symbol(3, "trips");
  Program program;
  const SlotId limit = add_slot(program, Storage::input, {});
  const SlotId starts = add_slot(program, Storage::input, {}, ElementType::boolean);
  const SlotId seed = add_slot(program, Storage::input, {1});
  const SlotId initial = compute(program, kAdd, Storage::workspace, {1}, {seed, seed});
  const SlotId last = add_slot(program, Storage::result, {last_length});
  const SlotId stack = add_slot(program, Storage::result, {trips, 2});
  program.steps.emplace_back(Repeat{body, 1, {limit, starts, initial}, {last, stack}});
  compute(program, kRepeatFirst, Storage::workspace, {1}, {limit});  // Overwrites `initial`.
  compute(program, kAdd, Storage::output, {last_length}, {last, last});
  compute(program, kAdd, Storage::output, {trips, 2}, {stack, stack});
  const Executor executor = load(program);

  const auto run = [&](int64_t count, bool goes) {
    return executor.run({scalar_of(count), scalar_of(goes, ElementType::boolean), vector_of({1})});
  };
  std::vector<Tensor> outputs = run(2, true);
  EXPECT_THAT(numbers_of(outputs[0]), ElementsAre(16, 16, 16));
  EXPECT_THAT(numbers_of(outputs[1]), ElementsAre(0, 0, 2, 2));
  outputs = run(1000, true);
  EXPECT_EQ(numbers_of(outputs[0]), Numbers(6, 128));
  EXPECT_THAT(numbers_of(outputs[1]), ElementsAre(0, 0, 2, 2, 4, 4, 6, 6, 8, 8));
  for (const std::vector<Tensor>& none : {run(0, true), run(-3, true), run(9, false)}) {
    EXPECT_THAT(numbers_of(none[0]), ElementsAre(4));
    EXPECT_THAT(none[1].shape, ElementsAre(0, 2));
  }
}

TEST(HostMemory, IsAlignedAndRunningOutIsAnError) {
  for (int64_t bytes : {0, 1, 200'000, 5 << 20}) {
    EXPECT_EQ(reinterpret_cast<uintptr_t>(allocate_on_host(bytes).get()) % kSlotAlignment, 0);
  }
  EXPECT_THROW(allocate_on_host(int64_t{1} << 60), Error);
}

int64_t resident_file_bytes() {
  std::ifstream status("/proc/self/statm");
  int64_t pages = 0;
  status >> pages >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

TEST(HostMemory, LoadingWeightsReleasesTheirFilePagesButNoOtherMemory) {
  constexpr int64_t kCount = 2 << 20;
  const testing::TemporaryDirectory directory;
  const Tensor on_heap = vector_of(Numbers(kCount, 7));
  const auto path = directory.path() / "weights";
  std::ofstream(path).write(reinterpret_cast<const char*>(on_heap.data.get()), on_heap.bytes());
  const Tensor mapped = {kInteger, {kCount}, map_file(path).start};

  Program program;
  for (const Tensor& constant : {mapped, on_heap}) {
    program.slots[add_slot(program, Storage::constant, {kCount})].constant = constant;
  }
  compute(program, kAdd, Storage::prepared, {kCount}, {0, 1});
  const int64_t before = resident_file_bytes();
  const Executor executor(program, make_host_device(kernels(), ThreadPool::shared(1)));
  EXPECT_LT(resident_file_bytes() - before, mapped.bytes() / 4);
  EXPECT_EQ(numbers_of(on_heap), Numbers(kCount, 7));
  EXPECT_EQ(numbers_of(mapped), Numbers(kCount, 7));
}

}  // namespace
}  // namespace sessile::runtime
