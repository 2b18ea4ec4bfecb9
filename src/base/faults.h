#pragma once

#include <cstdint>
#include <string>

// A kernel reports a fault as an index that is out of range. Some indices, on an axis of size one,
// are reserved for other faults.
namespace sessile {

inline constexpr int64_t kDivisionByZero = -0x5E55'11E0'0001;

std::string describe_fault(int64_t index, int64_t extent);

}  // namespace sessile
