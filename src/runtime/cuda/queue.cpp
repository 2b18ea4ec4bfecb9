#include "runtime/cuda/queue.h"

#include <atomic>
#include <bit>
#include <cstring>
#include <list>
#include <utility>

namespace sessile::runtime::cuda {
namespace {

// The driver's numbers.
constexpr unsigned kIndependentStream = 1;
constexpr unsigned kUntimedEvent = 2;
constexpr int kNotReady = 600;

/// A caller who holds some results makes a run's addresses alternate between a few sets.
constexpr size_t kRememberedSequences = 16;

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
  size_t buffer_count = 0;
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

EncodedMap encode(const DriverApi& api, const TileMap& map, const Launch& launch) {
  constexpr int kWords = 1;
  constexpr int kSwizzleOfLines = 3;
  constexpr int kFetchPairsOfLines = 3;
  constexpr uint64_t kBytes = 2;
  const uint64_t* given = &launch.arguments[launch.buffer_count + map.first_scalar];
  const std::array sizes{given[TileMap::kWidth], given[TileMap::kLines], given[TileMap::kStarts]};
  const std::array strides{kBytes * given[TileMap::kLineStride], kBytes * TileMap::kAlignment};
  const std::array<unsigned, 3> tile{TileMap::kTileWidth, static_cast<unsigned>(map.tile_lines), 1};
  const std::array<unsigned, 3> steps{1, 1, 1};
  if (std::ranges::max(sizes) > INT32_MAX)
    fail("cuda: an operand of a product has 32 GiB or more, which is not supported");
  EncodedMap encoded;
  // Nothing is copied from an empty operand.
  if (std::ranges::count(sizes, 0) != 0) return encoded;
  api.check(api.encode_map(&encoded, kWords, sizes.size(),
                           std::bit_cast<void*>(launch.arguments[map.buffer]), sizes.data(),
                           strides.data(), tile.data(), steps.data(), 0, kSwizzleOfLines,
                           kFetchPairsOfLines, 0),
            "describe an operand to the copy engine");
  return encoded;
}

class GpuQueue : public Queue {
 public:
  GpuQueue(const Context& context, std::shared_ptr<const std::vector<Function>> functions)
      : context_(context),
        api_(*context.api),
        functions_(std::move(functions)),
        own_stream_(context.create_stream(0)),
        stream_(own_stream_.get()) {
    if (std::ranges::none_of(*functions_, &Function::may_fault)) return;
    fault_ = context_.allocate_mapped(sizeof(FaultRecord));
    std::memset(fault_.get(), 0, sizeof(FaultRecord));
  }

  GpuQueue(const GpuQueue&) = delete;
  GpuQueue& operator=(const GpuQueue&) = delete;
  /// Queued work may still use the kernels, or after a failed run the caller's tensors.
  ~GpuQueue() override {
    has_left_ = stream_ != own_stream_.get();
    if (const Context::Scope scope(context_); scope.status() == 0) drain();
  }

  void upload(std::byte* device, const std::byte* host, int64_t bytes) final {
    if (bytes == 0) return;
    context_.run([&] {
      api_.check(api_.upload(device, host, bytes, stream_), "copy to the GPU");
      synchronize();
    });
  }

  void download(std::byte* host, const std::byte* device, int64_t bytes) final {
    if (bytes == 0) return;
    context_.run([&] {
      api_.check(api_.download(host, device, bytes, stream_), "copy from the GPU");
      synchronize();
    });
  }

  void copy(std::byte* target, const std::byte* source, int64_t bytes) final {
    if (bytes == 0) return;
    context_.run([&] { api_.check(api_.copy(target, source, bytes, stream_), "copy on the GPU"); });
  }

  void copy_rows(Rows target, Rows source, int64_t bytes, int64_t count) final {
    if (bytes == 0 || count < 2 || std::max(target.pitch, source.pitch) > INT32_MAX) {
      Queue::copy_rows(target, source, bytes, count);
      return;
    }
    const RowCopy copy{{.start = source.start, .pitch = source.pitch},
                       {.start = target.start, .pitch = target.pitch},
                       bytes,
                       count};
    context_.run([&] { api_.check(api_.copy_rows(&copy, stream_), "copy on the GPU"); });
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
      if (replay.launches.size() < 2 || is_captured() || (!replay.graph && ++replay.uses < 2)) {
        launch_each(replay, stream_);
        return;
      }
      if (!replay.graph) replay.graph = record(replay);
      api_.check(api_.launch_graph(replay.graph.get(), stream_), "launch a graph");
    });
  }

  void follow(void* stream) final {
    stream_ = stream;
    has_left_ = false;
  }

  void leave() final { has_left_ = true; }

  bool may_show_fault() const final {
    return fault_ && !context_.run([&] { return is_captured(); });
  }

  bool has_fault() const final {
    return fault_ && std::atomic_ref(*reinterpret_cast<uint64_t*>(fault_.get())).load() != 0;
  }

  std::optional<Fault> wait() final {
    context_.run([&] { api_.check(drain(), "finish the GPU's work"); });
    if (!has_fault()) return std::nullopt;
    FaultRecord record;
    std::memcpy(&record, fault_.get(), sizeof(record));
    std::memset(fault_.get(), 0, sizeof(record));
    return Fault{static_cast<int>(record.launch), record.index, record.extent};
  }

 private:
  void synchronize() const { api_.check(api_.synchronize_stream(stream_), "finish a copy"); }

  /// The streams of earlier callers may be gone.
  int drain() const {
    return has_left_ ? api_.synchronize_context() : api_.synchronize_stream(stream_);
  }

  /// Whether the caller is recording a graph of its own.
  bool is_captured() const {
    int status = 0;
    if (stream_ != own_stream_.get())
      api_.check(api_.is_capturing(stream_, &status), "use the caller's stream");
    return status != 0;
  }

  std::shared_ptr<Replay> replay_of(const Sequence& sequence) {
    auto replay = std::make_shared<Replay>();
    for (const Call& call : sequence.calls) {
      if (call.tasks == 0) continue;
      if (call.tasks > INT32_MAX)
        fail("cuda: a kernel needs {} blocks, more than a GPU can launch", call.tasks);
      const Function& function = (*functions_)[call.kernel];
      std::vector<uint64_t> arguments;
      arguments.reserve(call.buffers.size() + call.scalars.size() + 3);
      for (std::byte* buffer : call.buffers) arguments.push_back(std::bit_cast<uint64_t>(buffer));
      arguments.insert(arguments.end(), call.scalars.begin(), call.scalars.end());
      if (function.may_fault) {
        arguments.push_back(std::bit_cast<uint64_t>(fault_.get()));
        arguments.push_back(call.launch);
      }
      if (function.may_overlap) arguments.push_back(call.waits || replay->launches.empty());
      replay->launches.push_back(
          {call.kernel, call.tasks, call.buffers.size(), std::move(arguments)});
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

  void launch_each(Replay& replay, Handle stream) const {
    const EarlyStart early;
    std::vector<void*> parameters;
    std::vector<EncodedMap> maps;
    for (Launch& launch : replay.launches) {
      const Function& function = (*functions_)[launch.kernel];
      parameters.clear();
      maps.clear();
      for (const TileMap& map : function.tile_maps) maps.push_back(encode(api_, map, launch));
      for (uint64_t& argument : launch.arguments) parameters.push_back(&argument);
      for (EncodedMap& map : maps) parameters.push_back(&map);
      const LaunchShape shape{{static_cast<unsigned>(launch.blocks), 1, 1},
                              {static_cast<unsigned>(function.threads), 1, 1},
                              static_cast<unsigned>(function.shared_bytes),
                              stream,
                              &early,
                              function.may_overlap && api_.can_overlap ? 1U : 0U};
      api_.check(api_.launch(&shape, function.handle, parameters.data(), nullptr),
                 "launch a kernel");
    }
  }

  /// The queue's own stream cannot capture, since other threads could then not use the default one.
  Owned record(Replay& replay) const {
    const Owned stream = context_.create_stream(kIndependentStream);
    api_.check(api_.begin_capture(stream.get(), Context::kRelaxedCapture), "record a graph");
    launch_each(replay, stream.get());
    Handle graph = nullptr;
    api_.check(api_.end_capture(stream.get(), &graph), "record a graph");
    const Owned owner = context_.own(graph, api_.destroy_graph);
    Handle executable = nullptr;
    api_.check(api_.instantiate_graph(&executable, graph, 0), "instantiate a graph");
    return context_.own(executable, api_.destroy_executable);
  }

  Context context_;
  const DriverApi& api_;
  std::shared_ptr<const std::vector<Function>> functions_;
  /// Mapped, so that reading it takes no transfer.
  Memory fault_;
  Owned own_stream_;
  Handle stream_;
  bool has_left_ = false;
  std::list<std::shared_ptr<Replay>> recent_;
};

}  // namespace

std::unique_ptr<Queue> make_queue(const Context& context,
                                  std::shared_ptr<const std::vector<Function>> functions) {
  return std::make_unique<GpuQueue>(context, std::move(functions));
}

Milestone::Milestone(const Context& context) : context_(context) {
  const DriverApi& api = *context.api;
  context.run([&] {
    Handle event = nullptr;
    api.check(api.create_event(&event, kUntimedEvent), "create an event");
    event_ = context.own(event, api.destroy_event);
    api.check(api.record_event(event, nullptr), "record an event");
  });
}

bool Milestone::is_reached() const {
  return context_.run([&] { return context_.api->query_event(event_.get()) != kNotReady; });
}

void Milestone::precede(Handle stream) const {
  const DriverApi& api = *context_.api;
  context_.run([&] { api.check(api.await_event(stream, event_.get(), 0), "order a stream"); });
}

}  // namespace sessile::runtime::cuda
