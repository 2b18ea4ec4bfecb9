#include "driver/residue.h"

#include <link.h>
#include <malloc.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>

namespace sessile::driver {
namespace {

int release_if_ours(dl_phdr_info* object, size_t /*size*/, void* /*context*/) {
  const std::span segments(object->dlpi_phdr, object->dlpi_phnum);
  const auto holds_this_code = [&](const auto& segment) {
    const auto address = reinterpret_cast<uintptr_t>(&release_compiler_memory);
    return address - (object->dlpi_addr + segment.p_vaddr) < segment.p_memsz;
  };
  const bool is_llvm =
      std::string_view(object->dlpi_name).find("/libLLVM") != std::string_view::npos;
  if (!is_llvm && std::ranges::none_of(segments, holds_this_code)) return 0;
  const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  for (const auto& segment : segments) {
    // Only these are sure to hold what the file does.
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_W) != 0) continue;
    const uintptr_t start = object->dlpi_addr + segment.p_vaddr;
    const uintptr_t begin = (start + page - 1) / page * page;
    const uintptr_t end = (start + segment.p_filesz) / page * page;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the loader gives addresses as integers.
    if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
  }
  return 0;
}

}  // namespace

void release_compiler_memory() {
  malloc_trim(0);
  dl_iterate_phdr(release_if_ours, nullptr);
}

}  // namespace sessile::driver
