#include "runtime/cores.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>
#include <limits>
#include <string>

namespace sessile::runtime {
namespace {

std::optional<int> quota_of_group(const std::filesystem::path& group) {
  int64_t quota = 0;
  int64_t period = 0;
  // No limit is "max" in version 2, and -1 in version 1.
  if (std::ifstream version2(group / "cpu.max"); version2) {
    version2 >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  // Rounded down, because threads that spin past the quota get all of them suspended.
  return static_cast<int>(std::clamp<int64_t>(quota / period, 1, std::numeric_limits<int>::max()));
}

}  // namespace

std::optional<int> quota_in_cores(const std::filesystem::path& root) {
  std::optional<int> smallest;
  std::ifstream memberships(root / "proc/self/cgroup");
  std::string number;
  std::string controllers;
  std::string path;
  while (std::getline(memberships, number, ':') && std::getline(memberships, controllers, ':') &&
         std::getline(memberships, path)) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) {
      continue;
    }
    const std::filesystem::path mount = root / "sys/fs/cgroup" / controllers;
    for (auto group = std::filesystem::path(path).relative_path();; group = group.parent_path()) {
      const std::optional<int> quota = quota_of_group(mount / group);
      if (quota && (!smallest || *quota < *smallest)) smallest = quota;
      if (group.empty()) break;
    }
  }
  return smallest;
}

int available_cores() {
  std::array<cpu_set_t, 8> mask{};  // One set holds only 1024 cores.
  sched_getaffinity(0, sizeof(mask), mask.data());
  const int cores = std::max(1, CPU_COUNT_S(sizeof(mask), mask.data()));
  return std::min(cores, quota_in_cores().value_or(cores));
}

}  // namespace sessile::runtime
