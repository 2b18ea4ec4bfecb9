#pragma once

#include <string>
#include <vector>

#include "base/cpu_target.h"
#include "base/disk_cache.h"
#include "loop/function.h"
#include "runtime/host/device.h"

namespace sessile::cpu {

struct Object {
  std::string name;  ///< Of the kernel that it defines.
  std::string code;
  bool was_cached = false;
};

/// An object for each function, from the cache or compiled on up to `threads` threads.
std::vector<Object> generate(const std::vector<loop::Function>& functions, const CpuTarget& target,
                             const DiskCache& cache, int threads);

/// Loads objects, for a target that this machine runs, into the process.
runtime::HostKernels link(const std::vector<Object>& objects);

}  // namespace sessile::cpu
