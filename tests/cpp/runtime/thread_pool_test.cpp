#include "runtime/host/thread_pool.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <algorithm>
#include <fstream>
#include <thread>

#include "runtime/host/cores.h"
#include "support/child_process.h"
#include "support/temporary_directory.h"

namespace sessile::testing {
namespace {

using runtime::ThreadPool;

bool runs_each_once(ThreadPool& pool, int64_t tasks) {
  std::vector<int> counts(tasks);
  pool.run(tasks, [&](int64_t begin, int64_t end, int) {
    for (int64_t task = begin; task < end; ++task) ++counts[task];
  });
  return std::ranges::count(counts, 1) == tasks;
}

/// Returns only if every thread takes part.
bool all_threads_meet(ThreadPool& pool) {
  std::atomic<int> arrived = 0;
  std::vector<int64_t> first_tasks(pool.threads(), -1);
  pool.run(int64_t{100} * pool.threads(), [&](int64_t begin, int64_t, int thread) {
    if (first_tasks[thread] >= 0) return;
    first_tasks[thread] = begin;
    ++arrived;
    while (arrived < pool.threads()) std::this_thread::yield();
  });
  for (int thread = 0; thread < pool.threads(); ++thread) {
    if (first_tasks[thread] != int64_t{100} * thread) return false;
  }
  return true;
}

TEST(ThreadPool, EveryTaskRunsOnce) {
  for (int threads : {1, 2, 3, 8}) {
    ThreadPool pool(threads);
    for (int round = 0; round < 3000; ++round) ASSERT_TRUE(runs_each_once(pool, round % 70));
    EXPECT_TRUE(runs_each_once(pool, 100'003));
  }
}

TEST(ThreadPool, TasksMayOutnumberThirtyTwoBits) {
  ThreadPool pool(2);
  std::atomic<int64_t> count = 0;
  pool.run(int64_t{1} << 34, [&](int64_t begin, int64_t end, int) { count += end - begin; });
  EXPECT_EQ(count, int64_t{1} << 34);
}

TEST(ThreadPool, SleepersWakeAndStartOnTheirOwnRanges) {
  ThreadPool pool(4);
  for (int round = 0; round < 100; ++round) {
    ASSERT_TRUE(all_threads_meet(pool));
    std::this_thread::sleep_for(std::chrono::microseconds(round * 10));
  }
}

TEST(ThreadPool, TheTasksOfAStuckThreadAreStolen) {
  ThreadPool pool(2);
  std::atomic<int64_t> done = 0;
  pool.run(64, [&](int64_t begin, int64_t end, int) {
    done += end - begin;
    while (begin == 0 && done < 64) std::this_thread::yield();
  });
  EXPECT_EQ(done, 64);
}

TEST(ThreadPool, CallersMayOverlap) {
  const std::shared_ptr<ThreadPool> pool = ThreadPool::shared(3);
  EXPECT_EQ(pool, ThreadPool::shared(3));
  std::vector<std::jthread> callers;
  for (int caller = 0; caller < 4; ++caller) {
    callers.emplace_back([&] {
      for (int round = 0; round < 2000; ++round) ASSERT_TRUE(runs_each_once(*pool, 50));
    });
  }
}

TEST(ThreadPool, AForkedChildGetsWorkersOfItsOwn) {
  auto pool = std::make_unique<ThreadPool>(3);
  ASSERT_TRUE(all_threads_meet(*pool));
  const auto destroy = [&] { return pool.reset(), true; };
  EXPECT_TRUE(succeeds(start_child([&] { return all_threads_meet(*pool) && destroy(); })));
  EXPECT_TRUE(succeeds(start_child(destroy)));
  EXPECT_TRUE(all_threads_meet(*pool));
}

TEST(Cores, FollowAffinity) {
  EXPECT_TRUE(succeeds(start_child([] {
    cpu_set_t one = {};
    CPU_SET(sched_getcpu(), &one);
    return sched_setaffinity(0, sizeof(one), &one) == 0 && runtime::available_cores() == 1;
  })));
}

TEST(Cores, FollowTheSmallestQuota) {
  const TemporaryDirectory root;
  const auto write = [&](const std::string& file, const char* text) {
    std::filesystem::create_directories((root.path() / file).parent_path());
    std::ofstream(root.path() / file) << text;
  };
  EXPECT_EQ(runtime::quota_in_cores(root.path()), std::nullopt);
  write("proc/self/cgroup", "0::/outer/inner\n");
  write("proc/self/mountinfo", "3 1 0:5 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
  write("sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
  EXPECT_EQ(runtime::quota_in_cores(root.path()), std::nullopt);
  write("sys/fs/cgroup/cpu.max", "800000 100000\n");
  write("sys/fs/cgroup/outer/cpu.max", "350000 100000\n");
  EXPECT_EQ(runtime::quota_in_cores(root.path()), 3);

  // Version 1, as Docker mounts it: the container's own group lies at the mount point.
  write("proc/self/cgroup", "5:cpuset:/outer\n4:cpuacct,cpu:/pods/a b/inner\n");
  write("proc/self/mountinfo",
        "7 1 0:9 / /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
        "8 1 0:8 /pods/a\\040b /sys/fs/cgroup/cpu ro master:3 - cgroup cgroup rw,cpuacct,cpu\n"
        "9 1 0:8 /another /elsewhere ro - cgroup cgroup rw,cpuacct,cpu\n");
  for (const auto& [group, quota] :
       {std::pair("sys/fs/cgroup/cpu/", "450000\n"), std::pair("sys/fs/cgroup/cpu/inner/", "-1\n"),
        std::pair("elsewhere/", "100000\n")}) {
    write(std::string(group) + "cpu.cfs_quota_us", quota);
    write(std::string(group) + "cpu.cfs_period_us", "100000\n");
  }
  EXPECT_EQ(runtime::quota_in_cores(root.path()), 4);
  write("sys/fs/cgroup/cpu/inner/cpu.cfs_quota_us", "50000\n");
  EXPECT_EQ(runtime::quota_in_cores(root.path()), 1);
}

}  // namespace
}  // namespace sessile::testing
