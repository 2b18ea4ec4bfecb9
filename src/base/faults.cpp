#include "base/faults.h"

#include <fmt/core.h>

namespace sessile {

std::string describe_fault(int64_t index, int64_t extent) {
  if (extent == 1 && index == kDivisionByZero) return "integer division by zero";
  return fmt::format("index {} is out of range for an axis of size {}", index, extent);
}

}  // namespace sessile
