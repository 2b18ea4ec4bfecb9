#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace sessile {

/// Maps the start of an open file for reading, or gives null and sets `errno`. The mapping lasts
/// as long as any pointer that shares this one's ownership.
std::shared_ptr<std::byte> map_file(int descriptor, size_t bytes);

/// If `data` points into a mapped file, takes that range out of the process's resident memory. It
/// can still be read. Any other memory is left alone.
void release_file_pages(const std::shared_ptr<std::byte>& data, int64_t offset, int64_t bytes);

}  // namespace sessile
