#include "runtime/host/thread_pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <map>
#include <mutex>
#include <span>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "base/error.h"
#include "runtime/forks.h"

namespace sessile::runtime {
namespace {

constexpr size_t kCacheLine = 128;  // Processors fetch lines in pairs.
constexpr std::chrono::microseconds kSpinTime(400);
constexpr int64_t kLargestRound = INT32_MAX;

/// Waits some microseconds for the condition, and then lets a thread that shares the core run.
template <typename Condition>
bool spin_until(const Condition& condition) {
  for (int attempt = 0; attempt < 256; ++attempt) {
    if (condition()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("isb");
#endif
  }
  std::this_thread::yield();
  return false;
}

struct Range {
  uint32_t begin = 0;
  uint32_t end = 0;

  uint32_t size() const { return end - begin; }
};

/// The tasks of one thread that nobody has claimed yet.
class alignas(kCacheLine) Share {
 public:
  void assign(int64_t begin, int64_t end) {
    bounds_.store(begin | end << 32, std::memory_order_release);
  }
  bool has_tasks() const { return unpack(bounds_.load()).size() != 0; }

  /// Claims a fraction, so that there are few claims and the last ones are small.
  Range claim(bool is_owner) {
    uint64_t bounds = bounds_.load(std::memory_order_relaxed);
    while (true) {
      const Range left = unpack(bounds);
      if (left.size() == 0) return {};
      const uint32_t count = std::max(1U, left.size() / 4);
      const uint64_t rest = is_owner ? bounds + count : bounds - (uint64_t{count} << 32);
      if (bounds_.compare_exchange_weak(bounds, rest, std::memory_order_acquire)) {
        return is_owner ? Range{left.begin, left.begin + count} : Range{left.end - count, left.end};
      }
    }
  }

 private:
  static Range unpack(uint64_t bounds) {
    return {static_cast<uint32_t>(bounds), static_cast<uint32_t>(bounds >> 32)};
  }

  std::atomic<uint64_t> bounds_ = 0;
};

thread_local const Team* current_team = nullptr;

void divide(std::span<Share> shares, int64_t tasks) {
  const auto threads = std::ssize(shares);
  const auto boundary = [&](int64_t thread) { return (tasks * thread + threads - 1) / threads; };
  for (int64_t thread = threads - 1; thread >= 0; --thread)
    shares[thread].assign(boundary(thread), boundary(thread + 1));
}

template <typename Body>
void run_on_team(const Team& team, int threads, int64_t tasks, const Body& body) {
  thread_local std::vector<Share> own;
  if (std::ssize(own) < threads) own = std::vector<Share>(threads);
  const std::span shares = std::span(own).first(threads);
  divide(shares, tasks);
  auto work = [&team, &body, shares] {
    const int thread = team.thread_number();
    for (size_t distance = 0; distance < shares.size(); ++distance) {
      Share& share = shares[(thread + distance) % shares.size()];
      for (Range range; (range = share.claim(distance == 0)).size() != 0;) body(range, thread);
    }
  };
  team.parallel([](void* context) { (*static_cast<decltype(work)*>(context))(); }, &work, threads,
                0);
}

}  // namespace

TeamScope::TeamScope(const Team* team) : outer_(std::exchange(current_team, team)) {}

TeamScope::~TeamScope() { current_team = outer_; }

/// The workers of one process. A thread reads the job only after claiming tasks, which keeps the
/// job from ending, so that no thread ever has to check in.
class ThreadPool::Crew {
 public:
  struct Job {
    const void* context = nullptr;
    Function function = nullptr;
    int64_t first_task = 0;
  };

  explicit Crew(int threads) : shares_(threads) {
    workers_.reserve(threads);
    try {
      for (int thread = 1; thread < threads; ++thread) {
        workers_.emplace_back([this, thread] { serve(thread); });
      }
    } catch (const std::system_error& error) {
      stop();
      fail("cannot start {} threads: {}", threads, error.what());
    }
  }
  ~Crew() { stop(); }

  bool is_inherited() const { return birth_ != fork_count(); }

  bool try_run(Job job, int64_t tasks) {
    if (is_busy_.exchange(true, std::memory_order_acquire)) return false;
    job_ = job;
    unfinished_.store(tasks, std::memory_order_relaxed);
    divide(shares_, tasks);
    if (has_sleepers_.exchange(false)) wake();
    work(0);
    while (!spin_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
    }
    is_busy_.store(false, std::memory_order_release);
    return true;
  }

 private:
  void work(int thread) {
    for (size_t distance = 0; distance < shares_.size(); ++distance) {
      Share& share = shares_[(thread + distance) % shares_.size()];
      int64_t done = 0;
      for (Range range; (range = share.claim(distance == 0)).size() != 0; done += range.size()) {
        job_.function(job_.context, job_.first_task + range.begin, job_.first_task + range.end,
                      thread);
      }
      if (done != 0 && unfinished_.fetch_sub(done, std::memory_order_release) == done) return;
    }
  }

  void serve(int thread) {
    pthread_setname_np(pthread_self(), "sessile");
    const auto is_needed = [&] { return shares_[thread].has_tasks() || is_stopping_.load(); };
    while (!is_stopping_.load()) {
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (!spin_until(is_needed)) {
        if (std::chrono::steady_clock::now() < deadline) continue;
        const uint32_t seen = alarm_.load();
        has_sleepers_.exchange(true);
        if (!is_needed()) syscall(SYS_futex, &alarm_, FUTEX_WAIT_PRIVATE, seen, nullptr);
        break;
      }
      work(thread);
    }
  }

  void wake() {
    ++alarm_;
    syscall(SYS_futex, &alarm_, FUTEX_WAKE_PRIVATE, INT_MAX);
  }

  void stop() {
    is_stopping_ = true;
    wake();
    for (std::thread& worker : workers_) worker.join();
  }

  const int birth_ = fork_count();
  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  std::atomic<bool> is_stopping_ = false;
  alignas(kCacheLine) Job job_;
  std::atomic<int64_t> unfinished_ = 0;
  alignas(kCacheLine) std::atomic<bool> is_busy_ = false;
  std::atomic<bool> has_sleepers_ = false;
  std::atomic<uint32_t> alarm_ = 0;
};

ThreadPool::ThreadPool(int threads) : threads_(threads) {
  ensure(threads >= 1 && threads <= kLargestThreadCount, "a pool's size is out of range");
}

// A fork copies no threads, so an inherited crew can be neither used nor joined: it is abandoned.
ThreadPool::~ThreadPool() {
  Crew* current = crew_.load();
  if (current && !current->is_inherited()) delete current;
}

ThreadPool::Crew& ThreadPool::crew() {
  Crew* current = crew_.load();
  if (current && !current->is_inherited()) return *current;
  auto fresh = std::make_unique<Crew>(threads_);
  return crew_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

std::shared_ptr<ThreadPool> ThreadPool::shared(int threads) {
  static ForkSafeMutex mutex;
  // Never destroyed, since other threads may still load models while the process exits.
  static auto& pools = *new std::map<int, std::weak_ptr<ThreadPool>>;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<ThreadPool> pool = pools[threads].lock();
  if (!pool) pools[threads] = pool = std::make_shared<ThreadPool>(threads);
  return pool;
}

void ThreadPool::run(int64_t tasks, const void* context, Function function) {
  for (int64_t first = 0; first < tasks; first += kLargestRound) {
    const int64_t count = std::min(tasks - first, kLargestRound);
    const bool is_alone = count == 1 || threads_ == 1;
    if (!is_alone && current_team != nullptr) {
      run_on_team(*current_team, threads_, count, [&](Range range, int thread) {
        function(context, first + range.begin, first + range.end, thread);
      });
    } else if (is_alone || !crew().try_run({context, function, first}, count)) {
      function(context, first, first + count, 0);
    }
  }
}

}  // namespace sessile::runtime
