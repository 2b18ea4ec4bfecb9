#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace sessile::runtime {

inline constexpr int kLargestThreadCount = 1024;

/// The threads of an OpenMP runtime. They spin for milliseconds after their owner's work, so a pool
/// that takes turns with that owner does better to borrow them than to compete.
struct Team {
  void (*parallel)(void (*body)(void*), void* context, unsigned threads, unsigned flags) = nullptr;
  int (*thread_number)() = nullptr;
};

/// While it lives, the pools that this thread runs use the team, if there is one, as their workers.
class TeamScope {
 public:
  explicit TeamScope(const Team* team);
  ~TeamScope();
  TeamScope(const TeamScope&) = delete;
  TeamScope& operator=(const TeamScope&) = delete;

 private:
  const Team* outer_;
};

/// Runs numbered tasks on the calling thread and on workers. Each thread goes through its own
/// consecutive range in order, then steals from the ends of the others', so that a sleeping or
/// descheduled worker holds nothing up. Workers start when first needed, in a forked child too.
class ThreadPool {
 public:
  /// `threads` counts the caller.
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  /// The process's pool of this size. Models share it, so that their workers do not compete.
  static std::shared_ptr<ThreadPool> shared(int threads);

  int threads() const { return threads_; }

  /// Calls `body(begin, end, thread)`, which must not throw, on ranges that cover [0, tasks) once.
  /// The caller is thread zero. It works alone while another caller has the workers.
  template <typename Body>
  void run(int64_t tasks, const Body& body) {
    run(tasks, &body, [](const void* context, int64_t begin, int64_t end, int thread) {
      (*static_cast<const Body*>(context))(begin, end, thread);
    });
  }

 private:
  using Function = void (*)(const void* context, int64_t begin, int64_t end, int thread);
  class Crew;

  void run(int64_t tasks, const void* context, Function function);
  Crew& crew();

  int threads_;
  std::atomic<Crew*> crew_ = nullptr;
};

}  // namespace sessile::runtime
