#include "base/element_type.h"

#include <array>

namespace sessile {
namespace {

struct Description {
  std::string_view name;
  int size;
};

constexpr std::array<Description, 13> kDescriptions = {{
    {"bool", 1},
    {"int8", 1},
    {"int16", 2},
    {"int32", 4},
    {"int64", 8},
    {"uint8", 1},
    {"uint16", 2},
    {"uint32", 4},
    {"uint64", 8},
    {"float16", 2},
    {"bfloat16", 2},
    {"float32", 4},
    {"float64", 8},
}};

}  // namespace

std::string_view name_of(ElementType type) {
  return kDescriptions.at(static_cast<size_t>(type)).name;
}

int size_of(ElementType type) { return kDescriptions.at(static_cast<size_t>(type)).size; }

}  // namespace sessile
