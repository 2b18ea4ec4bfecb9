#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "base/mapped_file.h"
#include "base/tensor.h"
#include "frontend/onnx/model.h"
#include "ops/small_types.h"

namespace sessile::onnx {

/// The element type with this code of TensorProto's. Those that Sessile lacks are refused by name.
ElementType element_type(int64_t code);

/// Null for any other code.
const ops::SmallType* small_type(int64_t code);

/// A checkout without Git LFS holds a short text in the place of each large file.
void refuse_pointer(std::string_view bytes);

/// The bytes of a model and of its external data, which the tensors read from it keep alive.
class Storage {
 public:
  static Storage from_file(const std::filesystem::path& path);
  static Storage from_bytes(std::string bytes);

  std::string_view model_bytes() const { return model_.bytes; }
  /// One of a small type has a byte for each element.
  Tensor read(const TensorMessage& message);
  /// Those read so far, from the model's folder.
  std::vector<std::string> external_files() const;
  /// These too are those read so far, with the model's own.
  const FileWatch& files() const { return files_; }

 private:
  struct Block {
    std::shared_ptr<void> owner;
    std::string_view bytes;
  };

  Block map_file(const std::filesystem::path& path);
  Tensor decode(const TensorMessage& message);
  Tensor unpack(const TensorMessage& message, int bits);
  Block external_block(const TensorMessage& message, int64_t length);
  std::filesystem::path locate(std::string_view location) const;

  Block model_;
  FileWatch files_;
  std::filesystem::path path_;
  std::map<std::string_view, Block> external_files_;
};

}  // namespace sessile::onnx
