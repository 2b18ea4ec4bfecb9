#include "frontend/onnx/storage.h"

#include <cerrno>
#include <charconv>
#include <cstring>
#include <system_error>

#include "base/error.h"
#include "ops/value.h"

namespace sessile::onnx {
namespace {

namespace filesystem = std::filesystem;

bool is_inside(const filesystem::path& file, const filesystem::path& folder) {
  const filesystem::path relative = file.lexically_relative(folder);
  return !relative.empty() && *relative.begin() != "..";
}

int64_t external_number(const TensorMessage& message, std::string_view key, int64_t otherwise) {
  const auto entry = message.external_data.find(key);
  if (entry == message.external_data.end()) return otherwise;
  int64_t number = -1;
  const auto [end, error] = std::from_chars(entry->second.begin(), entry->second.end(), number);
  if (error != std::errc() || end != entry->second.end() || number < 0) {
    fail("expected a number for the {} of its external data, found \"{}\"", key, entry->second);
  }
  return number;
}

}  // namespace

ElementType element_type(int64_t code) {
  using enum ElementType;
  static const std::map<int64_t, ElementType> kTypes = {
      {1, float32}, {2, uint8},   {3, int8},     {4, uint16},   {5, int16},
      {6, int32},   {7, int64},   {9, boolean},  {10, float16}, {11, float64},
      {12, uint32}, {13, uint64}, {16, bfloat16}};
  static const std::map<int64_t, std::string_view> kOthers = {
      {8, "string"}, {14, "complex64"}, {15, "complex128"}};
  if (kTypes.contains(code)) return kTypes.at(code);
  if (kOthers.contains(code)) fail("the element type {} is not supported", kOthers.at(code));
  if (small_type(code) != nullptr)
    fail("the element type {} is not supported here", small_type(code)->name);
  fail("the element type with code {} is not supported", code);
}

const ops::SmallType* small_type(int64_t code) {
  constexpr int64_t kFirstCode = 17;
  const std::span<const ops::SmallType> types = ops::small_types();
  return code >= kFirstCode && code - kFirstCode < std::ssize(types) ? &types[code - kFirstCode]
                                                                     : nullptr;
}

Storage::Block Storage::map_file(const filesystem::path& path) {
  const auto [start, size] = sessile::map_file(path);
  files_.add(start);
  return {start, {reinterpret_cast<const char*>(start.get()), static_cast<size_t>(size)}};
}

void refuse_pointer(std::string_view bytes) {
  if (bytes.starts_with("version https://git-lfs.github.com/spec/"))
    fail("it is a Git LFS pointer, and not the file itself: run `git lfs pull`");
}

Storage Storage::from_file(const filesystem::path& path) {
  Storage storage;
  storage.model_ = storage.map_file(path);
  storage.path_ = filesystem::absolute(path);
  return storage;
}

Storage Storage::from_bytes(std::string bytes) {
  const auto owner = std::make_shared<std::string>(std::move(bytes));
  Storage storage;
  storage.model_ = {owner, *owner};
  return storage;
}

filesystem::path Storage::locate(std::string_view location) const {
  if (path_.empty()) {
    fail("its data is in the file \"{}\", which can only be found from a model's path", location);
  }
  const filesystem::path relative = filesystem::path(location).lexically_normal();
  if (!relative.empty() && relative.is_relative() && *relative.begin() != "..") {
    std::error_code error;
    filesystem::path file = filesystem::canonical(path_.parent_path() / relative, error);
    if (error) fail("cannot read its external data \"{}\": {}", location, error.message());
    // A Hugging Face cache links the model and its data to files in one other folder.
    if (is_inside(file, filesystem::canonical(path_.parent_path(), error)) ||
        file.parent_path() == filesystem::canonical(path_, error).parent_path()) {
      return file;
    }
  }
  fail("its external data \"{}\" is outside the model's folder", location);
}

Storage::Block Storage::external_block(const TensorMessage& message, int64_t length) {
  const auto entry = message.external_data.find("location");
  if (entry == message.external_data.end()) fail("its external data has no location");
  const std::string_view location = entry->second;
  if (!external_files_.contains(location)) external_files_[location] = map_file(locate(location));
  const Block& file = external_files_[location];
  const int64_t offset = external_number(message, "offset", 0);
  // Some writers give a length of zero for "all of it".
  if (const int64_t stated = external_number(message, "length", 0); stated != 0) length = stated;
  if (offset > std::ssize(file.bytes) || length > std::ssize(file.bytes) - offset) {
    fail("its external data \"{}\" is cut off: expected {} bytes at offset {}, in a file of {}",
         location, length, offset, file.bytes.size());
  }
  return {file.owner, file.bytes.substr(offset, length)};
}

Tensor Storage::unpack(const TensorMessage& message, int bits) {
  const int64_t count = Tensor{ElementType::uint8, message.dimensions}.size();
  TensorMessage as_bytes = message;
  as_bytes.data_type = 2;
  as_bytes.dimensions = {(count * bits + 7) / 8};
  const Tensor packed = decode(as_bytes);
  const Tensor tensor = Tensor::zeros(ElementType::uint8, message.dimensions);
  const std::byte* source = packed.data.get();
  for (int64_t position = 0, first = 0; position < count; ++position, first += bits) {
    std::byte value = source[first / 8] >> (first % 8);
    if (first % 8 + bits > 8) value |= source[first / 8 + 1] << (8 - first % 8);
    tensor.data.get()[position] = value & std::byte((1 << bits) - 1);
  }
  return tensor;
}

Tensor Storage::decode(const TensorMessage& message) {
  ops::check_limits(Shape(message.dimensions.begin(), message.dimensions.end()));
  const ops::SmallType* small = small_type(message.data_type);
  Tensor tensor{small != nullptr ? ElementType::uint8 : element_type(message.data_type),
                message.dimensions, nullptr};
  if (tensor.size() == 0) return Tensor::zeros(tensor.type, tensor.shape);
  // The typed field has a number for each byte, or for each element that bytes do not hold evenly.
  if (small != nullptr && small->bits < 8 &&
      (message.is_external || message.raw_data || 8 % small->bits == 0))
    return unpack(message, small->bits);
  if (message.is_external || message.raw_data) {
    const Block block = message.is_external ? external_block(message, tensor.bytes())
                                            : Block{model_.owner, message.raw_data.value_or("")};
    if (std::ssize(block.bytes) != tensor.bytes()) {
      fail("expected {} bytes of data, found {}", tensor.bytes(), block.bytes.size());
    }
    // Constants are never written.
    tensor.data = {block.owner,
                   reinterpret_cast<std::byte*>(const_cast<char*>(block.bytes.data()))};
    return tensor;
  }
  const std::vector<uint64_t> elements = parse_elements(message);
  if (std::ssize(elements) != tensor.size()) {
    fail("expected {} elements, found {}", tensor.size(), elements.size());
  }
  tensor = Tensor::zeros(tensor.type, tensor.shape);
  const size_t width = size_of(tensor.type);
  for (size_t position = 0; position < elements.size(); ++position) {
    std::memcpy(tensor.data.get() + position * width, &elements[position], width);
  }
  return tensor;
}

std::vector<std::string> Storage::external_files() const {
  std::vector<std::string> locations;
  for (const auto& [location, block] : external_files_)
    locations.push_back(filesystem::path(location).lexically_normal());
  return locations;
}

Tensor Storage::read(const TensorMessage& message) {
  try {
    return decode(message);
  } catch (const Error& error) {
    fail("tensor \"{}\": {}", message.name, error.what());
  }
}

}  // namespace sessile::onnx
