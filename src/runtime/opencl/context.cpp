#include "runtime/opencl/context.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/error.h"

namespace sessile::runtime::opencl {
namespace {

constexpr int kOffsetBits = 40;
constexpr int64_t kLargestOffset = (int64_t{1} << kOffsetBits) - 1;
constexpr size_t kMostBuffers = size_t{1} << (63 - kOffsetBits);
constexpr uint64_t kReadAndWrite = 1;

}  // namespace

Context& Context::of(const DeviceDescription& device) {
  static std::mutex mutex;
  // Never destroyed, since memory may be released while the process exits.
  static auto& contexts = *new std::map<Handle, std::unique_ptr<Context>>;
  const std::scoped_lock lock(mutex);
  std::unique_ptr<Context>& context = contexts[device.handle];
  if (!context) context.reset(new Context(device));
  return *context;
}

Context::Context(const DeviceDescription& device)
    : device_(device),
      handle_(create("open the device", api().create_context, nullptr, 1, &device.handle, nullptr,
                     nullptr)) {}

Memory Context::allocate(int64_t bytes) {
  bytes = std::max<int64_t>(bytes, 1);
  std::unique_lock lock(mutex_);
  // Drivers allocate lazily, and one that uses the host's memory would only fail by being killed.
  if (bytes > device_.memory_bytes - allocated_bytes_) {
    fail("opencl: {} has too little free memory for {} more bytes", device_.name, bytes);
  }
  if (const int64_t most = std::min(device_.largest_buffer_bytes, kLargestOffset); bytes > most) {
    fail("opencl: {} has too little memory in one buffer: {} bytes are needed, and it allows {}",
         device_.name, bytes, most);
  }
  if (unused_numbers_.empty()) {
    if (buffers_.size() == kMostBuffers)
      fail("opencl: more than {} buffers are in use", kMostBuffers);
    unused_numbers_.push_back(buffers_.size());
    buffers_.push_back(nullptr);
  }
  const size_t number = unused_numbers_.back();
  buffers_[number] =
      create("allocate memory", api().create_buffer, handle_, kReadAndWrite, bytes, nullptr);
  unused_numbers_.pop_back();
  allocated_bytes_ += bytes;
  lock.unlock();
  // The driver keeps a buffer until the queued work that uses it is done.
  return {reinterpret_cast<std::byte*>(number << kOffsetBits), [this, number, bytes](std::byte*) {
            const std::scoped_lock held(mutex_);
            api().release_buffer(std::exchange(buffers_[number], nullptr));
            unused_numbers_.push_back(number);
            allocated_bytes_ -= bytes;
          }};
}

Context::Place Context::locate(const std::byte* address) const {
  const auto bits = reinterpret_cast<uintptr_t>(address);
  const std::scoped_lock lock(mutex_);
  return {buffers_.at(bits >> kOffsetBits), bits & kLargestOffset};
}

}  // namespace sessile::runtime::opencl
