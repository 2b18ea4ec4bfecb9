#include "base/mapped_file.h"

#include <sys/mman.h>
#include <unistd.h>

namespace sessile {
namespace {

struct Unmapper {
  size_t bytes = 0;

  void operator()(std::byte* start) const { munmap(start, bytes); }
};

}  // namespace

std::shared_ptr<std::byte> map_file(int descriptor, size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (start == MAP_FAILED) return nullptr;
  return {static_cast<std::byte*>(start), Unmapper{bytes}};
}

void release_file_pages(const std::shared_ptr<std::byte>& data, int64_t offset, int64_t bytes) {
  if (bytes == 0 || !std::get_deleter<Unmapper>(data)) return;
  std::byte* start = data.get() + offset;
  const size_t into_page = reinterpret_cast<uintptr_t>(start) % sysconf(_SC_PAGESIZE);
  madvise(start - into_page, into_page + bytes, MADV_DONTNEED);
}

}  // namespace sessile
