#include "runtime/host/commons.h"

#include <sys/mman.h>
#include <unistd.h>
#include <xxhash.h>

#include <cstring>
#include <mutex>

#include "runtime/host/device.h"

namespace sessile::runtime {

std::shared_ptr<Commons> Commons::of_process() {
  static ForkSafeMutex mutex;
  // Never destroyed, since other threads may still load models while the process exits.
  static auto& known = *new std::weak_ptr<Commons>;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<Commons> commons = known.lock();
  if (!commons) known = commons = std::make_shared<Commons>();
  return commons;
}

Memory Commons::lend(int64_t bytes) {
  Memory block;
  {
    const std::scoped_lock lock(mutex_);
    if (const auto fitting = idle_.lower_bound(bytes); fitting != idle_.end()) {
      std::tie(bytes, block) = *fitting;
      idle_.erase(fitting);
    } else if (!idle_.empty()) {
      idle_.erase(std::prev(idle_.end()));
    }
  }
  if (!block) block = allocate_on_host(bytes);
  return {block.get(), [home = shared_from_this(), block, bytes](std::byte*) {
            const std::scoped_lock lock(home->mutex_);
            home->idle_.emplace(bytes, block);
          }};
}

Memory Commons::intern(Memory weight, int64_t bytes) {
  constexpr int64_t kFewestBytes = 64 << 10;
  if (bytes < kFewestBytes) return weight;
  const std::pair key(bytes, XXH3_64bits(weight.get(), bytes));
  const std::scoped_lock lock(mutex_);
  std::erase_if(weights_, [](const auto& entry) { return entry.second.expired(); });
  Memory earlier = weights_.try_emplace(key, weight).first->second.lock();
  if (!earlier || earlier == weight || std::memcmp(earlier.get(), weight.get(), bytes) != 0)
    return weight;
  const size_t page = sysconf(_SC_PAGESIZE);
  void* first = weight.get();
  size_t space = bytes;
  if (std::align(page, page, first, space)) madvise(first, space / page * page, MADV_DONTNEED);
  return earlier;
}

}  // namespace sessile::runtime
