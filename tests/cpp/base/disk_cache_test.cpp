#include "base/disk_cache.h"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <csignal>
#include <fstream>

#include "backend/cpu/codegen/compiler.h"
#include "support/child_process.h"
#include "support/kernel_runner.h"
#include "support/temporary_directory.h"

namespace sessile::testing {
namespace {

namespace filesystem = std::filesystem;

std::vector<filesystem::path> entries_of(const TemporaryDirectory& directory) {
  return {filesystem::directory_iterator(directory.path()), {}};
}

TEST(DiskCache, FindsWhatWasStoredUnderTheSameKey) {
  const TemporaryDirectory directory;
  const DiskCache cache(directory.path() / "not" / "yet");
  const std::string bytes("a\0b\r\n", 5);
  EXPECT_FALSE(cache.find("../key"));
  cache.store("../key", bytes);
  cache.store("empty", "");
  EXPECT_EQ(cache.find("../key"), bytes);
  EXPECT_EQ(cache.find("empty"), "");
  EXPECT_FALSE(cache.find("other"));
}

TEST(DiskCache, AnyDamageMakesAnEntryMissing) {
  const TemporaryDirectory directory;
  const DiskCache cache(directory.path());
  cache.store("key", "the value");
  const filesystem::path entry = entries_of(directory).at(0);
  const uintmax_t size = filesystem::file_size(entry);
  for (uintmax_t position = 0; position < size; ++position) {
    std::fstream(entry).seekp(static_cast<std::streamoff>(position)).put('#');
    EXPECT_FALSE(cache.find("key"));
    cache.store("key", "the value");
    filesystem::resize_file(entry, position);
    EXPECT_FALSE(cache.find("key"));
    cache.store("key", "the value");
    EXPECT_EQ(cache.find("key"), "the value");
  }
  filesystem::rename(entry, directory.path() / digest_of("other"));
  EXPECT_FALSE(cache.find("other"));
}

TEST(DiskCache, TheLeastRecentlyUsedEntriesMakeRoom) {
  namespace filesystem = std::filesystem;
  const testing::TemporaryDirectory directory;
  const filesystem::path folder = directory.path();
  const DiskCache cache(folder, 3500);
  const filesystem::path foreign = folder / digest_of("not an entry");
  std::ofstream(foreign) << std::string(9000, '?');
  const std::string bytes(1000, 'x');
  auto time = filesystem::file_time_type::clock::now() - std::chrono::hours(9);
  filesystem::last_write_time(foreign, time);
  for (const char* key : {"first", "second", "third"}) {
    cache.store(key, bytes);
    filesystem::last_write_time(folder / digest_of(key), time += std::chrono::hours(1));
  }
  ASSERT_EQ(cache.find("first"), bytes);
  cache.store("fourth", bytes);
  EXPECT_EQ(cache.find("second"), std::nullopt);
  for (const char* key : {"first", "third", "fourth"}) EXPECT_EQ(cache.find(key), bytes);
  EXPECT_TRUE(filesystem::exists(foreign));
}

TEST(DiskCache, ADirectoryThatCannotBeWrittenIsHarmless) {
  const TemporaryDirectory directory;
  std::ofstream(directory.path() / "file").put('x');
  const DiskCache cache(directory.path() / "file" / "cache");
  cache.store("key", "value");
  EXPECT_FALSE(cache.find("key"));
}

TEST(DiskCache, AWriteThatRunsOutOfSpaceLeavesNothing) {
  const TemporaryDirectory directory;
  EXPECT_TRUE(succeeds(start_child([&] {
    const rlimit limit = {100, 100};
    std::signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &limit);
    DiskCache(directory.path()).store("key", std::string(1000, 'x'));
    return true;
  })));
  EXPECT_TRUE(entries_of(directory).empty());
}

TEST(DiskCache, ConcurrentProcessesAlwaysSeeWholeEntries) {
  const TemporaryDirectory directory;
  const DiskCache cache(directory.path());
  std::vector<pid_t> children;
  for (char letter : {'a', 'b', 'c', 'd'}) {
    children.push_back(start_child([&] {
      for (int round = 0; round < 50; ++round) {
        cache.store("key", std::string(100 * letter, letter));
        const std::string found = cache.find("key").value_or("?");
        if (found != std::string(100 * found[0], found[0])) return false;
      }
      return true;
    }));
  }
  for (pid_t child : children) EXPECT_TRUE(succeeds(child));
  EXPECT_EQ(entries_of(directory).size(), 1);
}

TEST(DiskCache, ObjectsAreKeptByFunctionAndTargetAndDamagedOnesAreCompiledAgain) {
  const TemporaryDirectory directory;
  std::vector<loop::Function> functions;
  for (Operation operation : {Operation::add, Operation::subtract, Operation::multiply}) {
    functions.push_back(
        elementwise_function(ElementType::int32, 4, {{operation, ElementType::int32}}));
  }
  const auto cached_count = [&](std::string_view variant) {
    const CpuTarget target = cpu_target(variant);
    int count = 0;
    const auto objects = cpu::generate(functions, target, DiskCache(directory.path()), 2);
    for (size_t number = 0; number < objects.size(); ++number) {
      const cpu::Object& object = objects[number];
      EXPECT_TRUE(object.code == cpu::Compiler(target).compile(functions[number], object.name));
      count += object.was_cached ? 1 : 0;
    }
    return count;
  };
  EXPECT_EQ(cached_count("avx2"), 0);
  EXPECT_EQ(cached_count("avx2"), 3);
  filesystem::resize_file(entries_of(directory).at(0), 100);
  EXPECT_EQ(cached_count("avx2"), 2);
  EXPECT_EQ(cached_count("avx2"), 3);
  EXPECT_EQ(cached_count("sse2"), 0);
}

}  // namespace
}  // namespace sessile::testing
