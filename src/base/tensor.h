#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/literal.h"

namespace sessile {

inline constexpr int kLargestRank = 32;
inline constexpr int64_t kLargestTensorElements = int64_t{1} << 40;

/// Dense row-major elements, which need not be aligned. Copies share the elements.
struct Tensor {
  ElementType type = ElementType::float32;
  std::vector<int64_t> shape;
  /// Also keeps alive whatever holds the elements, such as a mapped file.
  std::shared_ptr<std::byte> data;

  /// Zeros in host memory.
  static Tensor zeros(ElementType type, std::vector<int64_t> shape);
  static Tensor scalar(Literal value);

  /// With elements of its own.
  Tensor copy() const;
  int64_t size() const;
  int64_t bytes() const { return size() * size_of(type); }
  Literal get(int64_t position) const;
  void set(int64_t position, Literal value);
};

}  // namespace sessile
