#include "runtime/host/device.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

#include "base/error.h"
#include "runtime/calls.h"
#include "runtime/recycler.h"

namespace sessile::runtime {
namespace {

constexpr int64_t kHugePage = 2 << 20;
/// Below this, a mapping of its own wastes more than the heap does.
constexpr int64_t kSmallestMapping = 128 << 10;

Memory map_pages(int64_t bytes) {
  const int64_t slack = bytes >= kHugePage ? kHugePage : 0;
  const size_t length = bytes + slack;
  void* mapping = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  void* start = mapping;
  if (slack != 0) {
    size_t space = length;
    std::align(kHugePage, bytes, start, space);
    madvise(start, bytes, MADV_HUGEPAGE);
  }
  return {static_cast<std::byte*>(start), [=](std::byte*) { munmap(mapping, length); }};
}

class HostQueue final : public Queue {
 public:
  HostQueue(const HostKernels& kernels, ThreadPool& pool) : kernels_(kernels), pool_(pool) {}

  void upload(std::byte* device, const std::byte* host, int64_t bytes) override {
    copy(device, host, bytes);
  }
  void download(std::byte* host, const std::byte* device, int64_t bytes) override {
    copy(host, device, bytes);
  }
  void copy(std::byte* target, const std::byte* source, int64_t bytes) override {
    constexpr int64_t kPiece = 256 << 10;
    pool_.run((bytes + kPiece - 1) / kPiece, [=](int64_t begin, int64_t end, int /*thread*/) {
      std::copy(source + begin * kPiece, source + std::min(end * kPiece, bytes),
                target + begin * kPiece);
    });
  }

  /// Threads that fault on one huge page all clear a page, and all but one in vain.
  void populate(std::byte* start, int64_t bytes) override {
    void* first = start;
    size_t space = bytes;
    if (!std::align(kHugePage, kHugePage, first, space)) return;
    pool_.run(static_cast<int64_t>(space) / kHugePage,
              [=](int64_t begin, int64_t end, int /*thread*/) {
                madvise(static_cast<std::byte*>(first) + begin * kHugePage,
                        (end - begin) * kHugePage, MADV_POPULATE_WRITE);
              });
  }

  void launch(Sequence& sequence) override {
    for (const Call& call : sequence.calls) {
      if (call.tasks == 0) continue;
      if (call.waits || call.tasks > INT32_MAX || wave_.size == kLargestWave) run_wave();
      wave_.calls[wave_.size++] = &call;
      if (call.tasks > INT32_MAX) run_wave();
    }
    run_wave();
  }

  std::optional<Fault> wait() override { return std::exchange(fault_, std::nullopt); }

 private:
  /// Calls with no wait between them.
  struct Wave {
    size_t size = 0;
    std::array<const Call*, kLargestWave> calls{};
  };

  /// A thread takes the same fraction of each call, as it would if they ran in turn, and so finds
  /// its rows in its own cache.
  void run_wave() {
    const Wave wave = std::exchange(wave_, {});
    if (wave.size == 0 || fault_) return;
    int64_t most = 0;
    for (const Call* call : std::span(wave.calls).first(wave.size)) {
      if (call->scratch_bytes > scratch_stride_) grow_scratch(call->scratch_bytes);
      most = std::max(most, call->tasks);
    }
    pool_.run(most, [wave, most, functions = kernels_.functions.data(), scratch = scratch_.get(),
                     stride = scratch_stride_,
                     records = records_.data()](int64_t begin, int64_t end, int thread) {
      for (size_t number = 0; number < wave.size; ++number) {
        const Call& call = *wave.calls[number];
        const auto scaled = [&](int64_t task) {
          return call.tasks == most ? task : (task * call.tasks + most - 1) / most;
        };
        for (int64_t task = scaled(begin), last = scaled(end); task < last; ++task) {
          functions[call.kernel](call.buffers.data(), call.scalars.data(), task,
                                 scratch + thread * stride, records + number);
        }
      }
    });
    for (size_t number = 0; number < wave.size; ++number) {
      if (records_[number].is_raised == 0) continue;
      const FaultRecord record = std::exchange(records_[number], {});
      if (!fault_) fault_ = Fault{wave.calls[number]->launch, record.index, record.extent};
    }
  }

  void grow_scratch(int64_t bytes) {
    scratch_stride_ = 0;
    scratch_.reset();
    scratch_ = allocate_on_host(with_headroom(bytes) * pool_.threads());
    scratch_stride_ = with_headroom(bytes);
  }

  const HostKernels& kernels_;
  ThreadPool& pool_;
  Memory scratch_;
  int64_t scratch_stride_ = 0;
  Wave wave_;
  std::array<FaultRecord, kLargestWave> records_;
  std::optional<Fault> fault_;
};

class HostDevice final : public Device {
 public:
  HostDevice(HostKernels kernels, std::shared_ptr<ThreadPool> pool,
             std::shared_ptr<Commons> commons)
      : kernels_(std::move(kernels)), pool_(std::move(pool)), commons_(std::move(commons)) {}

  bool is_host() const override { return true; }
  Memory allocate(int64_t bytes) override { return allocate_on_host(bytes); }
  std::unique_ptr<Queue> make_queue() override {
    return std::make_unique<HostQueue>(kernels_, *pool_);
  }
  Commons* commons() const override { return commons_.get(); }

 private:
  HostKernels kernels_;
  std::shared_ptr<ThreadPool> pool_;
  std::shared_ptr<Commons> commons_;
};

}  // namespace

Memory allocate_on_host(int64_t bytes) {
  const int64_t size = aligned_size(std::max<int64_t>(bytes, 1));
  Memory memory = size >= kSmallestMapping
                      ? map_pages(size)
                      : Memory(static_cast<std::byte*>(std::aligned_alloc(kSlotAlignment, size)),
                               [](std::byte* address) { std::free(address); });
  if (!memory) fail("out of memory: cannot allocate {} bytes", bytes);
  return memory;
}

void prefer_huge_pages(std::byte* start, int64_t bytes) {
  void* first = start;
  size_t space = bytes;
  if (std::align(kHugePage, kHugePage, first, space))
    madvise(first, space / kHugePage * kHugePage, MADV_HUGEPAGE);
}

std::shared_ptr<Device> make_host_device(HostKernels kernels, std::shared_ptr<ThreadPool> pool,
                                         std::shared_ptr<Commons> commons) {
  return std::make_shared<HostDevice>(std::move(kernels), std::move(pool), std::move(commons));
}

}  // namespace sessile::runtime
