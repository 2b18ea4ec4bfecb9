#include "runtime/cuda/gpu.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <list>
#include <utility>

#include "base/error.h"

namespace sessile::runtime::cuda {
namespace {

// The driver's numbers.
constexpr int kOutOfMemory = 2;
constexpr int kProcessorCount = 16;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr int kLargestSharedMemory = 97;
constexpr int kFunctionSharedMemory = 8;
constexpr unsigned kIndependentStream = 1;
constexpr int kRelaxedCapture = 2;

/// A caller who holds some results makes a run's addresses alternate between a few sets.
constexpr size_t kRememberedSequences = 16;

/// A driver object, which is destroyed with its last owner.
using Owned = std::shared_ptr<void>;

/// The primary context is never released, so that memory may outlive any model.
struct Context {
  const DriverApi* api = nullptr;
  Handle handle = nullptr;

  /// Runs the body in the context, and leaves the thread's own as it was.
  template <typename Body>
  auto run(const Body& body) const {
    api->check(api->push_context(handle), "use the GPU's context");
    const std::unique_ptr<const Context, void (*)(const Context*)> restore(
        this, [](const Context* self) { self->pop(); });
    return body();
  }

  /// Failures have nowhere to go from a destructor, and happen when the process is exiting.
  template <typename Object>
  std::shared_ptr<Object> own(Object* object, int (*destroy)(Object*)) const {
    return {object, [self = *this, destroy](Object* dead) {
              if (self.api->push_context(self.handle) != 0) return;
              destroy(dead);
              self.pop();
            }};
  }

  Memory allocate(int64_t bytes) const {
    return run([&] {
      std::byte* address = nullptr;
      const int status = api->allocate(&address, std::max<int64_t>(bytes, 1));
      if (status == kOutOfMemory)
        fail("cuda: the GPU has too little free memory for {} more bytes", bytes);
      api->check(status, "allocate GPU memory");
      // Freeing waits for queued work.
      return own(address, api->free);
    });
  }

  /// Host memory that kernels reach at the same address.
  Memory allocate_mapped(int64_t bytes) const {
    return run([&] {
      std::byte* address = nullptr;
      api->check(api->allocate_mapped(&address, bytes), "allocate mapped memory");
      return own(address, api->free_mapped);
    });
  }

  Owned create_stream(unsigned flags) const {
    return run([&] {
      Handle stream = nullptr;
      api->check(api->create_stream(&stream, flags), "create a stream");
      return own(stream, api->destroy_stream);
    });
  }

  void pop() const {
    Handle popped = nullptr;
    api->pop_context(&popped);
  }
};

struct Function {
  Owned module;
  Handle handle = nullptr;
  unsigned threads = 1;
  unsigned shared_bytes = 0;
  bool may_fault = false;
  bool may_overlap = false;
  std::optional<LibraryProduct> product;
};

/// As kernels write it.
struct FaultRecord {
  uint64_t is_set = 0;
  int64_t launch = 0;
  int64_t index = 0;
  int64_t extent = 0;
};

struct Launch {
  int kernel = 0;
  int64_t blocks = 0;
  std::vector<uint64_t> arguments;

  bool operator==(const Launch&) const = default;
};

struct Replay {
  std::vector<Launch> launches;
  int uses = 0;
  Owned graph;
};

struct GpuRecording : Recording {
  std::shared_ptr<Replay> replay;
};

class GpuQueue : public Queue {
 public:
  GpuQueue(const Context& context, std::shared_ptr<const std::vector<Function>> functions,
           const BlasApi* blas)
      : context_(context),
        api_(*context.api),
        functions_(std::move(functions)),
        blas_api_(blas),
        stream_(context.create_stream(0)) {}

  GpuQueue(const GpuQueue&) = delete;
  GpuQueue& operator=(const GpuQueue&) = delete;
  /// After a failed run, queued work may still use the caller's tensors.
  ~GpuQueue() override {
    if (api_.push_context(context_.handle) != 0) return;
    api_.synchronize_stream(stream_.get());
    blas_.reset();
    context_.pop();
  }

  void upload(std::byte* device, const std::byte* host, int64_t bytes) final {
    if (bytes == 0) return;
    context_.run([&] {
      api_.check(api_.upload(device, host, bytes, stream_.get()), "copy to the GPU");
      synchronize();
    });
  }

  void download(std::byte* host, const std::byte* device, int64_t bytes) final {
    if (bytes == 0) return;
    context_.run([&] {
      api_.check(api_.download(host, device, bytes, stream_.get()), "copy from the GPU");
      synchronize();
    });
  }

  void copy(std::byte* target, const std::byte* source, int64_t bytes) final {
    if (bytes == 0) return;
    context_.run(
        [&] { api_.check(api_.copy(target, source, bytes, stream_.get()), "copy on the GPU"); });
  }

  void launch(Sequence& sequence) final {
    if (!sequence.recording) {
      auto recording = std::make_unique<GpuRecording>();
      recording->replay = replay_of(sequence);
      sequence.recording = std::move(recording);
    }
    Replay& replay = *static_cast<GpuRecording&>(*sequence.recording).replay;

    context_.run([&] {
      // A graph costs more to build than to launch, so it waits for a sequence to come again.
      if (!replay.graph && replay.launches.size() > 1 && ++replay.uses > 1)
        replay.graph = record(replay);
      if (replay.graph) {
        api_.check(api_.launch_graph(replay.graph.get(), stream_.get()), "launch a graph");
        return;
      }
      for (Launch& launch : replay.launches) {
        if ((*functions_)[launch.kernel].product) {
          call_library(launch, stream_.get());
          continue;
        }
        const KernelNode node = node_of(launch);
        api_.check(api_.launch(node.function, node.grid[0], 1, 1, node.block[0], 1, 1,
                               node.shared_bytes, stream_.get(), node.parameters, nullptr),
                   "launch a kernel");
      }
    });
  }

  std::optional<Fault> wait() final {
    context_.run([&] { synchronize(); });
    FaultRecord record;
    if (fault_) std::memcpy(&record, fault_.get(), sizeof(record));
    if (record.is_set == 0) return std::nullopt;
    std::memset(fault_.get(), 0, sizeof(record));
    return Fault{static_cast<int>(record.launch), record.index, record.extent};
  }

 private:
  void synchronize() const {
    api_.check(api_.synchronize_stream(stream_.get()), "finish the GPU's work");
  }

  void call_library(const Launch& launch, Handle stream) {
    if (!blas_)
      blas_ = std::make_unique<Blas>(*blas_api_,
                                     [this](int64_t bytes) { return context_.allocate(bytes); });
    blas_->multiply(*(*functions_)[launch.kernel].product, launch.arguments, stream);
  }

  /// The library's kernels, as a graph. The queue's own stream cannot capture them, since other
  /// threads could then not use the default stream.
  Owned capture_library(const Launch& launch) {
    const Owned stream = context_.create_stream(kIndependentStream);
    api_.check(api_.begin_capture(stream.get(), kRelaxedCapture), "capture a library call");
    call_library(launch, stream.get());
    Handle graph = nullptr;
    api_.check(api_.end_capture(stream.get(), &graph), "capture a library call");
    return context_.own(graph, api_.destroy_graph);
  }

  std::shared_ptr<Replay> replay_of(const Sequence& sequence) {
    auto replay = std::make_shared<Replay>();
    for (const Call& call : sequence.calls) {
      if (call.tasks == 0) continue;
      if (call.tasks > INT32_MAX)
        fail("cuda: a kernel needs {} blocks, more than a GPU can launch", call.tasks);
      Launch& launch = replay->launches.emplace_back(Launch{call.kernel, call.tasks, {}});
      for (std::byte* buffer : call.buffers)
        launch.arguments.push_back(reinterpret_cast<uintptr_t>(buffer));
      launch.arguments.insert(launch.arguments.end(), call.scalars.begin(), call.scalars.end());
      if (!(*functions_)[call.kernel].may_fault) continue;
      if (!fault_) {
        fault_ = context_.allocate_mapped(sizeof(FaultRecord));
        std::memset(fault_.get(), 0, sizeof(FaultRecord));
      }
      launch.arguments.push_back(reinterpret_cast<uintptr_t>(fault_.get()));
      launch.arguments.push_back(call.launch);
    }
    const auto found = std::ranges::find_if(
        recent_, [&](const auto& other) { return other->launches == replay->launches; });
    if (found != recent_.end()) {
      recent_.splice(recent_.begin(), recent_, found);
    } else {
      recent_.push_front(std::move(replay));
      if (recent_.size() > kRememberedSequences) recent_.pop_back();
    }
    return recent_.front();
  }

  /// Valid until the next call.
  KernelNode node_of(Launch& launch) {
    parameters_.clear();
    for (uint64_t& argument : launch.arguments) parameters_.push_back(&argument);
    const Function& function = (*functions_)[launch.kernel];
    return {function.handle,
            {static_cast<unsigned>(launch.blocks), 1, 1},
            {function.threads, 1, 1},
            function.shared_bytes,
            parameters_.data()};
  }

  Owned record(Replay& replay) {
    Handle graph = nullptr;
    api_.check(api_.create_graph(&graph, 0), "create a graph");
    const Owned owner = context_.own(graph, api_.destroy_graph);
    Handle previous = nullptr;
    bool follows_overlapping = false;
    for (Launch& launch : replay.launches) {
      const Function& function = (*functions_)[launch.kernel];
      const bool overlaps = follows_overlapping && function.may_overlap;
      const size_t count = previous != nullptr && !overlaps ? 1 : 0;
      const Handle* after = count != 0 ? &previous : nullptr;
      Handle node = nullptr;
      const KernelNode kernel = node_of(launch);
      api_.check(function.product ? api_.add_graph_node(&node, graph, after, count,
                                                        capture_library(launch).get())
                                  : api_.add_kernel_node(&node, graph, after, count, &kernel),
                 "add a kernel to a graph");
      if (const OverlappingEdge edge; overlaps)
        api_.check(api_.add_edges(graph, &previous, &node, &edge, 1), "let two kernels overlap");
      previous = node;
      follows_overlapping = function.may_overlap && api_.add_edges != nullptr;
    }
    Handle executable = nullptr;
    api_.check(api_.instantiate_graph(&executable, graph, 0), "instantiate a graph");
    return context_.own(executable, api_.destroy_executable);
  }

  Context context_;
  const DriverApi& api_;
  std::shared_ptr<const std::vector<Function>> functions_;
  const BlasApi* blas_api_;
  std::unique_ptr<Blas> blas_;
  /// Mapped, so that reading it after a run takes no transfer.
  Memory fault_;
  Owned stream_;
  std::list<std::shared_ptr<Replay>> recent_;
  std::vector<void*> parameters_;
};

class Gpu : public Device {
 public:
  Gpu(const DriverApi& api, const std::vector<Kernel>& kernels, const BlasApi* blas)
      : context_{&api}, blas_(blas) {
    int device = 0;
    api.check(api.get_device(&device, 0), "find a GPU");
    api.check(api.retain_context(&context_.handle, device), "open the GPU");
    context_.run([&] {
      for (const Kernel& kernel : kernels) functions_->push_back(load(kernel));
    });
  }

  bool is_host() const final { return false; }
  Memory allocate(int64_t bytes) final { return context_.allocate(bytes); }
  std::unique_ptr<Queue> make_queue() final {
    return std::make_unique<GpuQueue>(context_, functions_, blas_);
  }

 private:
  Function load(const Kernel& kernel) const {
    if (kernel.product) {
      ensure(blas_ != nullptr, "a kernel needs cuBLASLt, which is not loaded");
      return {.product = kernel.product};
    }
    const DriverApi& api = *context_.api;
    Handle module = nullptr;
    api.check(api.load_module(&module, kernel.code.data()), "load a kernel");
    Function function{context_.own(module, api.unload_module),
                      nullptr,
                      static_cast<unsigned>(kernel.threads),
                      static_cast<unsigned>(kernel.shared_bytes),
                      kernel.may_fault,
                      kernel.may_overlap};
    api.check(api.get_function(&function.handle, module, kernel.name.c_str()), "find a kernel");
    api.check(api.set_function_attribute(function.handle, kFunctionSharedMemory,
                                         static_cast<int>(kernel.shared_bytes)),
              "reserve shared memory");
    return function;
  }

  Context context_;
  const BlasApi* blas_;
  std::shared_ptr<std::vector<Function>> functions_ = std::make_shared<std::vector<Function>>();
};

}  // namespace

std::vector<GpuDescription> describe_gpus(const DriverApi& api) {
  constexpr const char* kAction = "describe a GPU";
  int count = 0;
  api.check(api.count_devices(&count), "count the GPUs");
  std::vector<GpuDescription> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    int device = 0;
    api.check(api.get_device(&device, ordinal), kAction);
    const auto attribute = [&](int number) {
      int value = 0;
      api.check(api.get_attribute(&value, number, device), kAction);
      return value;
    };
    std::array<char, 256> name{};
    api.check(api.get_name(name.data(), name.size() - 1, device), kAction);
    size_t memory = 0;
    api.check(api.get_memory(&memory, device), kAction);
    gpus.push_back({name.data(), 10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor),
                    attribute(kProcessorCount), attribute(kLargestSharedMemory),
                    static_cast<int64_t>(memory)});
  }
  return gpus;
}

std::shared_ptr<Device> open_gpu(const DriverApi& api, const std::vector<Kernel>& kernels,
                                 const BlasApi* blas) {
  return std::make_shared<Gpu>(api, kernels, blas);
}

}  // namespace sessile::runtime::cuda
