#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "runtime/device.h"
#include "runtime/forks.h"

namespace sessile::runtime {

/// A size up to an eighth larger, so that a tensor that grows slowly is seldom allocated again.
int64_t with_headroom(int64_t bytes);

/// Hands out a device's memory, and takes it back when its last owner lets go. Faulting in fresh
/// pages costs more than most kernels that fill them. Blocks may outlive the recycler.
class Recycler : public std::enable_shared_from_this<Recycler> {
 public:
  /// Keeps at most `idle_limit` blocks that nobody uses.
  Recycler(Device& device, size_t idle_limit) : device_(device), idle_limit_(idle_limit) {
    idle_.reserve(idle_limit + 1);
  }

  Memory allocate(int64_t bytes);

 private:
  struct Block {
    Memory memory;
    int64_t bytes = 0;
    int64_t number = 0;  ///< In the order of allocation.
  };

  Block take(int64_t bytes);
  void give_back(Block block);

  Device& device_;
  size_t idle_limit_;
  std::atomic<int64_t> block_count_ = 0;
  ForkSafeMutex mutex_;
  std::vector<Block> idle_;  ///< The oldest first.
};

}  // namespace sessile::runtime
