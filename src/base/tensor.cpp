#include "base/tensor.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "base/error.h"

namespace sessile {

Tensor Tensor::copy() const {
  Tensor result = zeros(type, shape);
  if (bytes() > 0) std::memcpy(result.data.get(), data.get(), bytes());
  return result;
}

Tensor Tensor::zeros(ElementType type, std::vector<int64_t> shape) {
  Tensor tensor{type, std::move(shape), nullptr};
  const int64_t bytes = tensor.bytes();
  void* memory = std::calloc(std::max<int64_t>(bytes, 1), 1);
  if (memory == nullptr) fail("out of memory: a tensor needs {} bytes", bytes);
  tensor.data = {static_cast<std::byte*>(memory), [](std::byte* data) { std::free(data); }};
  return tensor;
}

Tensor Tensor::scalar(Literal value) {
  Tensor tensor = zeros(value.type, {});
  tensor.set(0, value);
  return tensor;
}

int64_t Tensor::size() const {
  for (const int64_t extent : shape) {
    if (extent < 0) fail("a tensor has the negative dimension {}", extent);
  }
  if (std::ranges::find(shape, 0) != shape.end()) return 0;
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (extent > kLargestTensorElements / count) {
      fail("a tensor has more than the limit of {} elements", kLargestTensorElements);
    }
    count *= extent;
  }
  return count;
}

Literal Tensor::get(int64_t position) const {
  Literal value{type, 0};
  const int width = size_of(type);
  std::memcpy(&value.bits, data.get() + position * width, width);
  if (type == ElementType::boolean && value.bits != 0) value.bits = 1;
  return value;
}

// NOLINTNEXTLINE(readability-make-member-function-const): it changes the elements.
void Tensor::set(int64_t position, Literal value) {
  ensure(value.type == type, "an element of the wrong type is written to a tensor");
  const int width = size_of(type);
  std::memcpy(data.get() + position * width, &value.bits, width);
}

}  // namespace sessile
