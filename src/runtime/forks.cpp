#include "runtime/forks.h"

#include <pthread.h>

#include <atomic>

namespace sessile::runtime {
namespace {

std::atomic<int> forks = 0;
/// It prefers readers, so a thread may hold several mutexes while a fork waits.
pthread_rwlock_t gate = PTHREAD_RWLOCK_INITIALIZER;

[[maybe_unused]] const int kHandlers =
    pthread_atfork([] { pthread_rwlock_wrlock(&gate); }, [] { pthread_rwlock_unlock(&gate); },
                   [] {
                     pthread_rwlock_init(&gate, nullptr);
                     ++forks;
                   });

}  // namespace

int fork_count() { return forks.load(std::memory_order_relaxed); }

void ForkSafeMutex::lock() {
  pthread_rwlock_rdlock(&gate);
  mutex_.lock();
}

void ForkSafeMutex::unlock() {
  mutex_.unlock();
  pthread_rwlock_unlock(&gate);
}

}  // namespace sessile::runtime
