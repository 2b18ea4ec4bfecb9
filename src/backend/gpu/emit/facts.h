#pragma once

#include <vector>

#include "index/expr.h"
#include "loop/function.h"

namespace sessile::gpu {

/// What is known of a value in every lane, thread and block. A GPU's registers have 32 bits and
/// its vector accesses must be aligned, so printers need this to write fast code.
struct Fact {
  /// Of an integer. Nothing means any value of its type, perhaps after wrapping.
  std::optional<Interval> range;
  /// A power of two that divides an integer, or a pointer's address.
  int64_t multiple = 1;
  /// Of a buffer: whether the kernel stores through it.
  bool is_written = false;
};

/// By value.
std::vector<Fact> find_facts(const loop::Function& function);

}  // namespace sessile::gpu
