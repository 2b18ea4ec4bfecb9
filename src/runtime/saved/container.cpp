#include "runtime/saved/container.h"

#include <xxhash.h>

#include <cstring>

#include "runtime/host/device.h"
#include "runtime/program.h"

namespace sessile::runtime {
namespace {

/// Its ends show a file that was transferred as text.
constexpr std::string_view kMagic = "\x89Sessile\r\n\x1A\n";
constexpr uint32_t kVersion = 2;
constexpr int64_t kLargestCheckedAtOnce = 32 << 20;

struct Header {
  char magic[12];
  uint32_t version;
  uint64_t table_bytes;
  uint64_t table_checksum;
};

int64_t checksum_of(std::string_view bytes) {
  return static_cast<int64_t>(XXH3_64bits(bytes.data(), bytes.size()));
}

void write_blobs(const Blobs& blobs, const Sink& sink) {
  int64_t end = 0;
  for (const auto& [offset, tensor] : blobs.placed()) {
    sink(std::string(offset - end, 0));
    sink({reinterpret_cast<const char*>(tensor.data.get()), static_cast<size_t>(tensor.bytes())});
    release_file_pages(tensor.data, 0, tensor.bytes());
    end = offset + tensor.bytes();
  }
}

}  // namespace

void write_container(const Sections& sections, const Blobs& blobs, const Sink& sink) {
  // Padding belongs to a section, so that every byte is under some checksum.
  std::vector<std::string> bodies;
  std::vector<Container::Entry> entries;
  int64_t end = 0;
  for (const auto& [name, bytes] : sections) {
    entries.push_back({name, end, std::ssize(bytes), checksum_of(bytes)});
    end += std::ssize(bodies.emplace_back(bytes));
  }
  const std::string& padding = bodies.emplace_back(aligned_size(end) - end, 0);
  entries.push_back({"padding", end, std::ssize(padding), checksum_of(padding)});
  XXH3_state_t state;
  XXH3_INITSTATE(&state);
  XXH3_64bits_reset(&state);
  write_blobs(blobs, [&](std::string_view bytes) {
    XXH3_64bits_update(&state, bytes.data(), bytes.size());
  });
  entries.push_back({"weights", aligned_size(end), blobs.bytes(),
                     static_cast<int64_t>(XXH3_64bits_digest(&state))});

  Blobs none;
  Archive archive(none);
  archive(entries);
  std::string table = std::move(archive).written();
  table.resize(aligned_size(std::ssize(table) + sizeof(Header)) - sizeof(Header));
  Header header{{}, kVersion, table.size(), static_cast<uint64_t>(checksum_of(table))};
  kMagic.copy(header.magic, sizeof header.magic);
  sink({reinterpret_cast<const char*>(&header), sizeof header});
  sink(table);
  for (const std::string& body : bodies) sink(body);
  write_blobs(blobs, sink);
}

Container Container::open(const std::filesystem::path& path) {
  const MappedFile file = map_file(path, true);
  return {path.string(), {ElementType::uint8, {file.size}, file.start}};
}

Container Container::from_bytes(std::string_view bytes) {
  const Tensor copy{ElementType::uint8, {std::ssize(bytes)}, allocate_on_host(std::ssize(bytes))};
  bytes.copy(reinterpret_cast<char*>(copy.data.get()), bytes.size());
  return {"the saved model", copy};
}

bool Container::has_magic(std::string_view bytes) { return bytes.starts_with(kMagic.substr(0, 8)); }

Container::Container(std::string name, Tensor contents)
    : name_(std::move(name)), bytes_(std::move(contents)) {
  if (!has_magic(bytes())) fail("{} is not a saved model of Sessile's", name_);
  Header header{};
  if (bytes().size() < sizeof header) fail("{} is cut off", name_);
  if (!bytes().starts_with(kMagic)) fail("{} is damaged: its line ends were converted", name_);
  std::memcpy(&header, bytes().data(), sizeof header);
  if (header.version == 0 || header.version > kVersion) {
    fail("{} has format version {}, but this release reads only up to {}", name_, header.version,
         kVersion);
  }
  const std::string_view table = bytes().substr(sizeof header, header.table_bytes);
  if (table.size() != header.table_bytes) fail("{} is cut off", name_);
  if (static_cast<uint64_t>(checksum_of(table)) != header.table_checksum)
    fail("{} is damaged: the checksum of its table is wrong", name_);
  body_ = static_cast<int64_t>(sizeof header + table.size());
  decode(table, [&](Archive& archive) {
    archive(entries_);
    Archive::expect(!entries_.empty() && body_ % kSlotAlignment == 0);
  });
  int64_t end = 0;
  for (const Entry& entry : entries_) {
    if (entry.offset != end || entry.size < 0 || entry.size > std::ssize(bytes()) - body_ - end)
      fail("{} is cut off: it ends within its section '{}'", name_, entry.name);
    end += entry.size;
    if (&entry != &entries_.back() || are_weights_checked()) check(entry);
  }
  if (body_ + end != std::ssize(bytes())) fail("{} is damaged: it goes on past its end", name_);
}

std::string_view Container::bytes() const {
  return {reinterpret_cast<const char*>(bytes_.data.get()), static_cast<size_t>(bytes_.bytes())};
}

void Container::write(const Sink& sink) const {
  file().guard([&] {
    sink(bytes());
    // The file's time alone would miss a change that keeps it, or one under another name.
    for (const Entry& entry : entries_) check(entry);
  });
  release_file_pages(bytes_.data, 0, bytes_.bytes());
}

FileWatch Container::file() const {
  FileWatch watch;
  watch.add(bytes_.data);
  return watch;
}

std::string_view Container::part(const Entry& entry) const {
  return bytes().substr(body_ + entry.offset, entry.size);
}

void Container::check(const Entry& entry) const {
  if (checksum_of(part(entry)) != entry.checksum)
    fail("{} is damaged: the checksum of its section '{}' is wrong", name_, entry.name);
}

bool Container::are_weights_checked() const {
  return entries_.back().size <= kLargestCheckedAtOnce;
}

void Container::check_weights() const {
  if (are_weights_checked()) return;
  check(entries_.back());
  release_file_pages(bytes_.data, 0, bytes_.bytes());
}

std::vector<std::string_view> Container::sections(std::string_view name) const {
  std::vector<std::string_view> found;
  for (const Entry& entry : entries_) {
    if (entry.name == name) found.push_back(part(entry));
  }
  return found;
}

void Container::decode(std::string_view section, const std::function<void(Archive&)>& read) const {
  const Entry weights = entries_.empty() ? Entry() : entries_.back();
  Archive archive(section, {ElementType::uint8,
                            {weights.size},
                            {bytes_.data, bytes_.data.get() + body_ + weights.offset}});
  file().guard([&] {
    try {
      read(archive);
    } catch (const Error& error) {
      fail("{}: {}", name_, error.what());
    } catch (const InternalError& error) {
      fail("{}: its contents are damaged ({})", name_, error.what());
    }
  });
}

}  // namespace sessile::runtime
