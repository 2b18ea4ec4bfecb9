#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace sessile::runtime {

/// Bytes on a device, freed with their last owner. On a GPU the host cannot dereference them.
using Memory = std::shared_ptr<std::byte>;

/// A launch with its arguments evaluated.
struct Call {
  int kernel = 0;
  int launch = 0;  ///< What a `Fault` of this call reports.
  int64_t tasks = 0;
  int64_t scratch_bytes = 0;
  std::vector<std::byte*> buffers;  ///< That of an empty slot may be null.
  std::vector<int64_t> scalars;
  std::vector<int64_t> bytes;  ///< Of each buffer, unless the device is the host.
  /// If false, it may run at the same time as the calls since the last one that waits.
  bool waits = true;
};

/// Whatever a device keeps in order to repeat a sequence quickly, such as a CUDA graph.
struct Recording {
  virtual ~Recording() = default;
};

/// Calls that run in order, with nothing for the host to do between them. It stays with one queue.
struct Sequence {
  std::vector<Call> calls;  ///< One with no tasks does nothing.
  /// The queue may set this. The executor resets it whenever it changes anything in `calls`.
  std::unique_ptr<Recording> recording;
};

/// An index out of range.
struct Fault {
  int launch = 0;
  int64_t index = 0;
  int64_t extent = 0;
};

/// Does work in order, perhaps after the method has returned. One thread uses it at a time, but not
/// always the same one. Each concurrent run has its own. Sizes may be zero.
class Queue {
 public:
  virtual ~Queue() = default;

  /// The host's bytes have been read, or written, when these two return.
  virtual void upload(std::byte* device, const std::byte* host, int64_t bytes) = 0;
  virtual void download(std::byte* host, const std::byte* device, int64_t bytes) = 0;
  virtual void copy(std::byte* target, const std::byte* source, int64_t bytes) = 0;
  struct Rows {
    std::byte* start;
    int64_t pitch;
  };
  virtual void copy_rows(Rows target, Rows source, int64_t bytes, int64_t count) {
    for (int64_t row = 0; row < count && bytes > 0; ++row)
      copy(target.start + (row * target.pitch), source.start + (row * source.pitch), bytes);
  }
  /// A hint that this freshly allocated range is about to be written.
  virtual void populate(std::byte* /*start*/, int64_t /*bytes*/) {}
  virtual void launch(Sequence& sequence) = 0;
  /// Gives the work that follows to a stream of the caller's, if the device has streams.
  virtual void follow(void* /*stream*/) {}
  /// Says that the stream may be gone from now on.
  virtual void leave() {}
  /// Whether waiting now could show a fault.
  virtual bool may_show_fault() const { return true; }
  /// Whether work that nothing has waited for is known to have met a fault.
  virtual bool has_fault() const { return false; }
  /// Waits for all work. Gives the first fault since the previous wait, and forgets it.
  virtual std::optional<Fault> wait() = 0;
};

class Commons;

/// A processor with a model's kernels loaded. Any number of threads may use it at once.
class Device {
 public:
  virtual ~Device() = default;

  /// Whether kernels use the host's memory, so that inputs and outputs need no transfer.
  virtual bool is_host() const = 0;
  /// Devices with the same one can use each other's memory.
  virtual const void* memory_space() const { return nullptr; }
  /// At least one byte, aligned to `kSlotAlignment` and not cleared. Raises `Error` if there is too
  /// little. The memory may outlive the device, and be released, from any thread, while queued work
  /// still uses it. It may be slow: the executor keeps and recycles what it gets.
  virtual Memory allocate(int64_t bytes) = 0;
  virtual std::unique_ptr<Queue> make_queue() = 0;
  /// If not null, its programs get their workspace there, and put their weights there.
  virtual Commons* commons() const { return nullptr; }
};

}  // namespace sessile::runtime
