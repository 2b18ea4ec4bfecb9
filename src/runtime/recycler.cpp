#include "runtime/recycler.h"

#include <algorithm>
#include <bit>

#include "runtime/program.h"

namespace sessile::runtime {

int64_t with_headroom(int64_t bytes) {
  const auto magnitude = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(bytes)));
  const int64_t step = std::max(kSlotAlignment, magnitude / 8);
  return std::max(step, (bytes + step - 1) / step * step);
}

Memory Recycler::allocate(int64_t bytes) {
  bytes = with_headroom(bytes);
  Block block = take(bytes);
  if (!block.memory) block = {device_.allocate(bytes), bytes, block_count_++};
  std::byte* address = block.memory.get();
  return {address, [home = weak_from_this(), block = std::move(block)](std::byte*) mutable {
            if (const auto recycler = home.lock()) recycler->give_back(std::move(block));
          }};
}

Recycler::Block Recycler::take(int64_t bytes) {
  const std::scoped_lock lock(mutex_);
  // Ties go to the first that was allocated, so that later runs get the first run's addresses.
  auto best = idle_.end();
  for (auto block = idle_.begin(); block != idle_.end(); ++block) {
    if (block->bytes < bytes || block->bytes > 2 * bytes) continue;
    if (best == idle_.end() ||
        std::tie(block->bytes, block->number) < std::tie(best->bytes, best->number)) {
      best = block;
    }
  }
  if (best != idle_.end()) {
    Block block = std::move(*best);
    idle_.erase(best);
    return block;
  }
  // Blocks that do not fit make room for the new one, so that keeping them never raises the peak.
  auto kept = idle_.begin();
  for (int64_t freed = 0; kept != idle_.end() && freed < bytes; ++kept) freed += kept->bytes;
  idle_.erase(idle_.begin(), kept);
  return {};
}

void Recycler::give_back(Block block) {
  const std::scoped_lock lock(mutex_);
  idle_.push_back(std::move(block));
  if (idle_.size() > idle_limit_) idle_.erase(idle_.begin());
}

}  // namespace sessile::runtime
