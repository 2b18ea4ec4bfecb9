#include "runtime/opencl/queue.h"

#include <ranges>
#include <utility>

#include "base/error.h"
#include "runtime/program.h"

namespace sessile::runtime::opencl {
namespace {

struct Module {
  Binary binary;
  std::vector<Kernel> kernels;
};

/// As `report_fault` writes it.
struct Report {
  int64_t is_set = 0;
  int64_t launch = 0;
  int64_t index = 0;
  int64_t extent = 0;
};

class OpenclQueue : public Queue {
 public:
  explicit OpenclQueue(std::shared_ptr<const Module> module)
      : module_(std::move(module)),
        context_(*module_->binary.context),
        queue_(create("create a queue", api().create_queue, context_.handle(),
                      context_.device().handle, 0),
               api().release_queue),
        kernels_(module_->kernels.size()) {}

  OpenclQueue(const OpenclQueue&) = delete;
  OpenclQueue& operator=(const OpenclQueue&) = delete;
  /// After a failed run, queued work may still use memory that another queue is about to get.
  ~OpenclQueue() override { api().finish(queue_.get()); }

  void upload(std::byte* device, const std::byte* host, int64_t bytes) final {
    if (bytes == 0) return;
    const auto [buffer, offset] = context_.locate(device);
    check(api().write(queue_.get(), buffer, 1, offset, bytes, host, 0, nullptr, nullptr),
          "copy to the device");
  }

  void download(std::byte* host, const std::byte* device, int64_t bytes) final {
    if (bytes == 0) return;
    const auto [buffer, offset] = context_.locate(device);
    check(api().read(queue_.get(), buffer, 1, offset, bytes, host, 0, nullptr, nullptr),
          "copy from the device");
  }

  void copy(std::byte* target, const std::byte* source, int64_t bytes) final {
    if (bytes == 0) return;
    const Context::Place from = context_.locate(source);
    const Context::Place to = context_.locate(target);
    check(api().copy(queue_.get(), from.buffer, to.buffer, from.offset, to.offset, bytes, 0,
                     nullptr, nullptr),
          "copy on the device");
  }

  void launch(Sequence& sequence) final {
    for (const Call& call : sequence.calls) {
      if (call.tasks > INT32_MAX)
        fail("opencl: a kernel needs {} work-groups, more than can be launched", call.tasks);
      if (call.tasks != 0) launch(call);
    }
  }

  std::optional<Fault> wait() final {
    check(api().finish(queue_.get()), "finish the device's work");
    if (!std::exchange(may_have_faulted_, false)) return std::nullopt;
    Report report;
    download(reinterpret_cast<std::byte*>(&report), report_.get(), sizeof(report));
    if (report.is_set == 0) return std::nullopt;
    report_.reset();
    return Fault{static_cast<int>(report.launch), report.index, report.extent};
  }

 private:
  void launch(const Call& call) {
    const Kernel& kernel = module_->kernels[call.kernel];
    Owned& instance = kernels_[call.kernel];
    if (!instance) instance = instantiate(module_->binary, kernel);
    unsigned position = 0;
    const auto pass = [&](auto value) {
      check(api().set_argument(instance.get(), position++, sizeof(value), &value),
            "pass an argument to a kernel");
    };
    places_.clear();
    for (const std::byte* address : call.buffers) places_.push_back(context_.locate(address));
    Memory table;
    if (kernel.has_table) {
      table = write_table(call);
      for (const Context::Place& place : places_ | std::views::take(kMostObjectsBesideTable))
        pass(place.buffer);
      pass(context_.locate(table.get()).buffer);
    } else {
      for (const Context::Place& place : places_) pass(place.buffer);
      for (const Context::Place& place : places_) pass(place.offset);
      for (const int64_t scalar : call.scalars) pass(scalar);
    }
    if (kernel.may_fault) {
      pass(report_buffer());
      pass(int64_t{call.launch});
      may_have_faulted_ = true;
    }
    const size_t group_threads = kernel.threads;
    const size_t threads = group_threads * call.tasks;
    check(api().launch(queue_.get(), instance.get(), 1, nullptr, &threads, &group_threads, 0,
                       nullptr, nullptr),
          "launch a kernel");
    for (size_t number = kMostObjectsBesideTable; number < places_.size(); ++number) {
      if (kernel.is_written[number])
        copy(call.buffers[number], table.get() + places_[number].offset, call.bytes[number]);
    }
  }

  /// Also copies in the buffers whose objects cannot be passed, and gives them their new offsets.
  Memory write_table(const Call& call) {
    const auto bytes = static_cast<int64_t>(8 * (places_.size() + call.scalars.size()));
    int64_t end = aligned_size(bytes);
    for (size_t number = kMostObjectsBesideTable; number < places_.size(); ++number)
      places_[number].offset = std::exchange(end, end + aligned_size(call.bytes[number]));
    std::vector<int64_t> numbers;
    for (const Context::Place& place : places_) numbers.push_back(place.offset);
    numbers.insert(numbers.end(), call.scalars.begin(), call.scalars.end());
    Memory table = context_.allocate(end);
    upload(table.get(), reinterpret_cast<const std::byte*>(numbers.data()), bytes);
    for (size_t number = kMostObjectsBesideTable; number < places_.size(); ++number)
      copy(table.get() + places_[number].offset, call.buffers[number], call.bytes[number]);
    return table;
  }

  Handle report_buffer() {
    if (!report_) {
      const Report none;
      report_ = context_.allocate(sizeof(none));
      upload(report_.get(), reinterpret_cast<const std::byte*>(&none), sizeof(none));
    }
    return context_.locate(report_.get()).buffer;
  }

  std::shared_ptr<const Module> module_;
  Context& context_;
  Owned queue_;
  /// A kernel object holds its arguments, so queues cannot share one.
  std::vector<Owned> kernels_;
  std::vector<Context::Place> places_;
  Memory report_;
  bool may_have_faulted_ = false;
};

class OpenclDevice : public Device {
 public:
  explicit OpenclDevice(Module module) : module_(std::make_shared<Module>(std::move(module))) {}

  bool is_host() const final { return false; }
  const void* memory_space() const final { return module_->binary.context; }
  Memory allocate(int64_t bytes) final { return module_->binary.context->allocate(bytes); }
  std::unique_ptr<Queue> make_queue() final { return std::make_unique<OpenclQueue>(module_); }

 private:
  std::shared_ptr<const Module> module_;
};

}  // namespace

std::shared_ptr<Device> open_device(const Binary& binary, std::vector<Kernel> kernels) {
  for (Kernel& kernel : kernels) std::string().swap(kernel.source);
  return std::make_shared<OpenclDevice>(Module{binary, std::move(kernels)});
}

}  // namespace sessile::runtime::opencl
