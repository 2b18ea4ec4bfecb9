#include "base/disk_cache.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <tuple>
#include <vector>

namespace sessile {
namespace {

constexpr std::streamoff kDigestLength = 32;
constexpr std::streamoff kLargestEntry = 256 << 20;

/// It covers the name, so that one entry cannot pass for another.
std::string checksum_of(const std::string& name, std::string_view bytes) {
  return digest_of(name + digest_of(bytes));
}

/// The directory may be one that holds other files too, and those are not ours to delete.
bool is_entry(const std::filesystem::path& path) {
  const std::string name = path.filename();
  std::string content(kDigestLength, '\0');
  const auto is_digest = [](const std::string& text) {
    return text.size() == kDigestLength &&
           text.find_first_not_of("0123456789abcdef") == std::string::npos;
  };
  return is_digest(name) &&
         std::ifstream(path, std::ios::binary).read(content.data(), kDigestLength) &&
         is_digest(content);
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
  utimensat(AT_FDCWD, (directory_ / name).c_str(), nullptr, 0);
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
  // Listing the directory is slow. Drawing lots does it about once for each 32nd of the capacity
  // that is written, with no count for processes to share.
  if (XXH3_64bits(name.data(), name.size()) % (capacity_ / 32 + 1) < entry.size()) evict();
}

void DiskCache::evict() const {
  namespace filesystem = std::filesystem;
  std::vector<std::tuple<filesystem::file_time_type, uint64_t, filesystem::path>> entries;
  uint64_t total = 0;
  std::error_code error;
  for (filesystem::directory_iterator file(directory_, error); !error && file != end(file);
       file.increment(error)) {
    std::error_code unfit;
    const uint64_t size = file->file_size(unfit);
    if (unfit || !is_entry(file->path())) continue;
    entries.emplace_back(file->last_write_time(unfit), size, file->path());
    total += size;
  }
  std::ranges::sort(entries);
  for (const auto& [used, size, path] : entries) {
    if (total <= capacity_) break;
    filesystem::remove(path, error);
    total -= size;
  }
}

}  // namespace sessile
