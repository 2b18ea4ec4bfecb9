#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <set>

namespace sessile {

struct MappedFile {
  /// The mapping lasts as long as any pointer that shares this one's ownership.
  std::shared_ptr<std::byte> start;
  int64_t size = 0;
};

/// For reading. Raises `Error` unless it is a regular file that can be read. If the file is
/// overwritten, the bytes may become any others, but reading them never ends the process.
/// Without checksums, even a new owner counts as a change, since a copy may keep size and time.
MappedFile map_file(const std::filesystem::path& path, bool has_checksums = false);

/// The mapped files that some work reads.
class FileWatch {
 public:
  /// Adds the file that `data` points into, if any.
  void add(const std::shared_ptr<void>& data);
  /// Raises `Error` if one has been written since it was mapped.
  void check() const;

  /// Checks before and after the work, which may have failed for that reason.
  void guard(const std::function<void()>& work) const;

 private:
  std::set<std::shared_ptr<void>, std::owner_less<>> files_;
};

/// If `data` points into a mapped file, takes that range out of the process's resident memory. It
/// can still be read. Any other memory is left alone.
void release_file_pages(const std::shared_ptr<std::byte>& data, int64_t offset, int64_t bytes);

}  // namespace sessile
