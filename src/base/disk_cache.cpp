#include "base/disk_cache.h"

#include <fmt/core.h>
#include <unistd.h>
#include <xxhash.h>

#include <cstdlib>
#include <fstream>

namespace sessile {
namespace {

constexpr std::streamoff kDigestLength = 32;
constexpr std::streamoff kLargestEntry = 256 << 20;

/// It covers the name, so that one entry cannot pass for another.
std::string checksum_of(const std::string& name, std::string_view bytes) {
  return digest_of(name + digest_of(bytes));
}

}  // namespace

std::string digest_of(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::optional<std::string> DiskCache::find(std::string_view key) const {
  if (directory_.empty()) return std::nullopt;
  const std::string name = digest_of(key);
  // The size comes from the open file, because another process may replace the entry at any time.
  std::ifstream file(directory_ / name, std::ios::binary | std::ios::ate);
  const std::streamoff size = file.tellg();
  if (size < kDigestLength || size > kLargestEntry) return std::nullopt;
  std::string entry(size, '\0');
  file.seekg(0).read(entry.data(), size);
  std::string bytes = entry.substr(kDigestLength);
  if (!entry.starts_with(checksum_of(name, bytes))) return std::nullopt;
  return bytes;
}

void DiskCache::store(std::string_view key, std::string_view bytes) const {
  if (directory_.empty()) return;
  std::error_code error;
  std::filesystem::create_directories(directory_, error);
  const std::string name = digest_of(key);
  std::string temporary = directory_ / (name + ".XXXXXX");
  const int descriptor = mkstemp(temporary.data());
  if (descriptor < 0) return;
  const std::string entry = checksum_of(name, bytes).append(bytes);
  const bool is_written = write(descriptor, entry.data(), entry.size()) == std::ssize(entry);
  const bool is_closed = close(descriptor) == 0;
  if (!is_written || !is_closed || rename(temporary.c_str(), (directory_ / name).c_str()) != 0) {
    unlink(temporary.c_str());
  }
}

}  // namespace sessile
