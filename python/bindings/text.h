#pragma once

#include <nanobind/nanobind.h>

#include <string>
#include <string_view>

namespace sessile::python {

/// A model's names, and so any message that quotes them, need not be valid UTF-8.
inline nanobind::str to_text(std::string_view text) {
  PyObject* decoded =
      PyUnicode_DecodeUTF8(text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace");
  if (decoded == nullptr) throw nanobind::python_error();
  return nanobind::steal<nanobind::str>(decoded);
}

inline std::string from_bytes(const nanobind::bytes& bytes) {
  return {bytes.c_str(), bytes.size()};
}

}  // namespace sessile::python
