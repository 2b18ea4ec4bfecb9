#include "driver/report/peaks.h"

#include <algorithm>
#include <chrono>
#include <limits>

#include "backend/cpu/codegen/generate.h"
#include "loop/builder.h"

namespace sessile::driver {
namespace {

using loop::Builder;
using loop::Value;

constexpr ElementType kFloat = ElementType::float32;
/// Enough to hide the latency of every multiplier, and few enough for sixteen registers.
constexpr int kChains = 12;
constexpr int64_t kStepsInTask = 1 << 15;
constexpr int kTasksForThread = 64;
/// Several streams keep more requests in flight than one.
constexpr int kStreams = 4;
constexpr int64_t kBytesInTask = 1 << 20;
/// The block must be far larger than the caches, which grow with the cores.
constexpr int64_t kFewestBytes = 256 << 20;
constexpr int64_t kBytesForThread = 16 << 20;

/// Repeats `step` on independent chains, which start from the task's part of the buffer and end in
/// it.
template <typename Step>
loop::Function make_chains(int lanes, int chains, int64_t steps, int64_t task_bytes,
                           const Step& step) {
  Builder builder;
  const Value part = builder.offset(
      builder.buffer(0, kFloat),
      builder.multiply(builder.task(), builder.integer(task_bytes / size_of(kFloat))));
  const auto place = [&](int64_t chain) {
    return builder.offset(part, builder.integer(chain * lanes));
  };
  std::vector<Value> sums(chains);
  for (int chain = 0; chain < chains; ++chain)
    sums[chain] = builder.variable(builder.load(place(chain), lanes));
  builder.loop(builder.integer(0), builder.integer(steps), [&](Value number) {
    for (int chain = 0; chain < chains; ++chain) {
      const Value position = builder.multiply(builder.add(number, builder.integer(chain * steps)),
                                              builder.integer(lanes));
      builder.write(sums[chain],
                    step(builder, builder.read(sums[chain]), builder.offset(part, position)));
    }
  });
  for (int chain = 0; chain < chains; ++chain)
    builder.store(place(chain), builder.read(sums[chain]));
  return std::move(builder).finish();
}

/// The shortest time of all the tasks. Noise only ever adds time.
double best_seconds(runtime::Device& device, int kernel, int64_t tasks, int64_t task_bytes) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::milliseconds kDuration(100);
  const runtime::Memory memory = device.allocate(tasks * task_bytes);
  std::fill_n(memory.get(), tasks * task_bytes, std::byte{0});
  runtime::Sequence sequence;
  sequence.calls.push_back({.kernel = kernel, .tasks = tasks, .buffers = {memory.get()}});
  const std::unique_ptr<runtime::Queue> queue = device.make_queue();
  double best = std::numeric_limits<double>::infinity();
  const Clock::time_point deadline = Clock::now() + kDuration;
  for (int round = 0; round < 3 || Clock::now() < deadline; ++round) {
    const Clock::time_point start = Clock::now();
    queue->launch(sequence);
    best = std::min(best, std::chrono::duration<double>(Clock::now() - start).count());
  }
  return best;
}

}  // namespace

Peaks measure_peaks(int threads) {
  const CpuTarget target = cpu_target(runnable_cpu_targets()[0]);
  const int lanes = target.vector_bytes / size_of(kFloat);
  const int64_t chain_bytes = int64_t{kChains} * target.vector_bytes;
  const std::vector<loop::Function> functions = {
      make_chains(lanes, kChains, kStepsInTask, chain_bytes,
                  [](Builder& builder, Value sum, Value /*address*/) {
                    return builder.apply(Operation::multiply_add,
                                         {sum, builder.like(sum, 0.75), builder.like(sum, 0.25)});
                  }),
      make_chains(lanes, kStreams, kBytesInTask / kStreams / target.vector_bytes, kBytesInTask,
                  [&](Builder& builder, Value sum, Value address) {
                    return builder.add(sum, builder.load(address, lanes));
                  })};
  const auto device =
      runtime::make_host_device(cpu::link(cpu::generate(functions, target, DiskCache(""), 1)),
                                runtime::ThreadPool::shared(threads));

  const int64_t tasks = int64_t{kTasksForThread} * threads;
  const int64_t flops = 2 * tasks * kStepsInTask * kChains * lanes;
  const int64_t bytes = std::clamp(kBytesForThread * threads, kFewestBytes, 8 * kFewestBytes);
  return {
      static_cast<double>(flops) / best_seconds(*device, 0, tasks, chain_bytes),
      static_cast<double>(bytes) / best_seconds(*device, 1, bytes / kBytesInTask, kBytesInTask)};
}

}  // namespace sessile::driver
