#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace sessile {

/// A 128-bit hash in hexadecimal.
std::string digest_of(std::string_view bytes);

/// Bytes by key, shared by any number of threads and processes. It never fails: an entry that is
/// damaged, or that cannot be written, is missing.
class DiskCache {
 public:
  /// With an empty path it holds nothing. Past about `capacity` bytes, the entries that were used
  /// least recently are deleted.
  explicit DiskCache(std::filesystem::path directory, uint64_t capacity = uint64_t{512} << 20)
      : directory_(std::move(directory)), capacity_(capacity) {}

  bool is_enabled() const { return !directory_.empty(); }
  std::optional<std::string> find(std::string_view key) const;
  void store(std::string_view key, std::string_view bytes) const;

 private:
  void evict() const;

  std::filesystem::path directory_;
  uint64_t capacity_;
};

}  // namespace sessile
