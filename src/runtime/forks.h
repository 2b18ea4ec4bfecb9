#pragma once

#include <mutex>

// A fork copies one thread, and every lock as it is.
namespace sessile::runtime {

/// How many forks lie between this process and the one that loaded Sessile.
int fork_count();

/// A fork waits until no thread holds one, so that the child finds what they guard whole.
class ForkSafeMutex {
 public:
  void lock();
  void unlock();

 private:
  std::mutex mutex_;
};

}  // namespace sessile::runtime
