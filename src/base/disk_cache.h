#pragma once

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
  /// With an empty path it holds nothing.
  explicit DiskCache(std::filesystem::path directory) : directory_(std::move(directory)) {}

  std::optional<std::string> find(std::string_view key) const;
  void store(std::string_view key, std::string_view bytes) const;

 private:
  std::filesystem::path directory_;
};

}  // namespace sessile
