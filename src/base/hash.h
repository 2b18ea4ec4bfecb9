#pragma once

#include <cstdint>

namespace sessile {

/// Folds a value into a hash for tables. The result is the same in every process.
constexpr uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ (hash >> 29) ^ value) * 0x9E3779B97F4A7C15ULL;
  return (hash ^ (hash >> 32)) + 0x632BE59BD9B4E019ULL;
}

}  // namespace sessile
