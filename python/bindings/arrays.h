#pragma once

#include <nanobind/nanobind.h>

#include <deque>
#include <vector>

#include "base/tensor.h"

namespace sessile::python {

/// The NumPy dtype of an element type.
nanobind::handle dtype_of(ElementType type);

/// Tensors over the memory of C-contiguous NumPy arrays, valid while this object lives. It must be
/// made and destroyed with the GIL held.
class BorrowedArrays {
 public:
  explicit BorrowedArrays(const nanobind::list& arrays);

  const std::vector<Tensor>& tensors() const { return tensors_; }

 private:
  struct Buffer {
    explicit Buffer(nanobind::handle array);
    Buffer(const Buffer&) = delete;
    ~Buffer() { PyBuffer_Release(&view); }

    Py_buffer view{};
  };

  std::deque<Buffer> buffers_;
  std::vector<Tensor> tensors_;
};

/// Writable NumPy arrays that take over the tensors' memory.
nanobind::list to_arrays(std::vector<Tensor> tensors);

}  // namespace sessile::python
