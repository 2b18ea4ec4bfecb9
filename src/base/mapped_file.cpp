#include "base/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <tuple>

#include "base/error.h"

namespace sessile {
namespace {

/// An entry of a list that only grows, so that a signal handler can walk it. It is reused.
struct Mapping {
  std::atomic<bool> is_taken = true;
  std::atomic<std::byte*> start = nullptr;
  std::atomic<size_t> bytes = 0;
  std::atomic<bool> was_cut = false;
  Mapping* next = nullptr;
};

std::atomic<Mapping*> mappings = nullptr;
struct sigaction earlier_handler = {};

/// Reading past the end of a file that has been cut raises this signal. Zeros then take its place.
void on_bus_error(int number, siginfo_t* info, void* context) {
  const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
  for (Mapping* each = mappings; each != nullptr && info->si_code > 0; each = each->next) {
    std::byte* start = each->start;
    if (start == nullptr || address - reinterpret_cast<uintptr_t>(start) >= each->bytes) continue;
    each->was_cut = true;
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (mmap(start, each->bytes, PROT_READ, flags, -1, 0) != MAP_FAILED) return;
  }
  if ((earlier_handler.sa_flags & SA_SIGINFO) != 0) {
    earlier_handler.sa_sigaction(number, info, context);
    return;
  }
  sigaction(number, &earlier_handler, nullptr);
  raise(number);
}

Mapping* enter(std::byte* start, size_t bytes) {
  [[maybe_unused]] static const int kInstalled = [] {
    struct sigaction handler = {};
    handler.sa_sigaction = on_bus_error;
    handler.sa_flags = SA_SIGINFO | SA_ONSTACK;
    return sigaction(SIGBUS, &handler, &earlier_handler);
  }();
  Mapping* mapping = mappings;
  while (mapping != nullptr && mapping->is_taken.exchange(true)) mapping = mapping->next;
  if (mapping == nullptr) {
    mapping = new Mapping{.next = mappings};
    while (!mappings.compare_exchange_weak(mapping->next, mapping)) {
    }
  }
  mapping->was_cut = false;
  mapping->bytes = bytes;
  mapping->start = start;
  return mapping;
}

/// It keeps no descriptor, because a model may have more files than a process may open.
struct Unmapper {
  Mapping* mapping = nullptr;
  std::filesystem::path path;
  struct stat status = {};
  bool has_checksums = false;

  void operator()(std::byte* start) const {
    mapping->start = nullptr;
    munmap(start, mapping->bytes);
    mapping->is_taken = false;
  }

  /// A file that has been deleted, or replaced by another, is still as it was.
  bool has_changed() const {
    struct stat now = {};
    const auto stamp = [&](const struct stat& of) {
      const timespec& time = has_checksums ? of.st_mtim : of.st_ctim;
      return std::tuple(of.st_size, time.tv_sec, time.tv_nsec);
    };
    return mapping->was_cut || (stat(path.c_str(), &now) == 0 && now.st_dev == status.st_dev &&
                                now.st_ino == status.st_ino && stamp(now) != stamp(status));
  }
};

}  // namespace

MappedFile map_file(const std::filesystem::path& path, bool has_checksums) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  struct stat status = {};
  const bool is_open = file >= 0 && fstat(file, &status) == 0;
  const bool is_regular = is_open && S_ISREG(status.st_mode);
  const auto size = static_cast<size_t>(status.st_size);
  void* start =
      is_regular && size > 0 ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0) : nullptr;
  const std::error_code error(errno, std::generic_category());
  if (file >= 0) close(file);
  if (!is_open || start == MAP_FAILED) fail("cannot read {}: {}", path.string(), error.message());
  if (!is_regular) fail("cannot read {}: it is not a file", path.string());
  if (size == 0) return {};
  auto* bytes = static_cast<std::byte*>(start);
  return {
      {bytes, Unmapper{enter(bytes, size), std::filesystem::absolute(path), status, has_checksums}},
      status.st_size};
}

void FileWatch::add(const std::shared_ptr<void>& data) {
  if (std::get_deleter<Unmapper>(data) != nullptr) files_.insert(data);
}

void FileWatch::check() const {
  for (const std::shared_ptr<void>& file : files_) {
    if (const auto* mapped = std::get_deleter<Unmapper>(file); mapped->has_changed())
      fail("{} has changed since it was opened", mapped->path.string());
  }
}

void FileWatch::guard(const std::function<void()>& work) const {
  check();
  try {
    work();
  } catch (const std::exception&) {
    check();
    throw;
  }
  check();
}

void release_file_pages(const std::shared_ptr<std::byte>& data, int64_t offset, int64_t bytes) {
  if (bytes == 0 || !std::get_deleter<Unmapper>(data)) return;
  std::byte* start = data.get() + offset;
  const size_t into_page = reinterpret_cast<uintptr_t>(start) % sysconf(_SC_PAGESIZE);
  madvise(start - into_page, into_page + bytes, MADV_DONTNEED);
}

}  // namespace sessile
