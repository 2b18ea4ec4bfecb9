#pragma once

// A saved model's file: named sections, each with a checksum. docs/deployment.md has the layout.

#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "base/mapped_file.h"
#include "runtime/saved/archive.h"

namespace sessile::runtime {

using Sections = std::vector<std::pair<std::string, std::string>>;
using Sink = std::function<void(std::string_view)>;

void write_container(const Sections& sections, const Blobs& blobs, const Sink& sink);

/// Copies share the bytes. All of these raise `Error`, with the file's name, if it is damaged.
class Container {
 public:
  static Container open(const std::filesystem::path& path);
  static Container from_bytes(std::string_view bytes);
  static bool has_magic(std::string_view bytes);

  const std::string& name() const { return name_; }
  /// Writes it again as it was opened. The sink must discard what it got if this raises `Error`.
  void write(const Sink& sink) const;
  /// For all work that reads its tensors.
  FileWatch file() const;
  /// In the order in which they were written.
  std::vector<std::string_view> sections(std::string_view name) const;
  /// Calls `read` on a section, whose tensors lie in this file.
  void decode(std::string_view section, const std::function<void(Archive&)>& read) const;

  /// Reading all of a large model's weights would take longer than the rest of loading, so they are
  /// checked apart, before their first use.
  bool are_weights_checked() const;
  void check_weights() const;

 private:
  struct Entry {
    std::string name;
    int64_t offset = 0;
    int64_t size = 0;
    int64_t checksum = 0;

    friend void transfer(Archive& archive, Entry& entry) {
      archive(entry.name, entry.offset, entry.size, entry.checksum);
    }
  };
  friend void write_container(const Sections& sections, const Blobs& blobs, const Sink& sink);

  Container(std::string name, Tensor bytes);
  std::string_view bytes() const;
  std::string_view part(const Entry& entry) const;
  void check(const Entry& entry) const;

  std::string name_;
  Tensor bytes_;
  int64_t body_ = 0;
  /// The weights are the last.
  std::vector<Entry> entries_;
};

}  // namespace sessile::runtime
