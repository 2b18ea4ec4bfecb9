#include "runtime/host/cores.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <fstream>
#include <limits>
#include <sstream>
#include <string>
#include <vector>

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

bool lists_cpu(const std::string& names) {
  return ("," + names + ",").find(",cpu,") != std::string::npos;
}

/// The kernel writes spaces and backslashes in octal.
std::filesystem::path unescaped(std::string text) {
  for (size_t at = 0; (at = text.find('\\', at)) != std::string::npos; ++at) {
    const auto letter = static_cast<char>(std::strtol(text.substr(at + 1, 3).c_str(), nullptr, 8));
    text.replace(at, 4, 1, letter);
  }
  return text;
}

struct Mount {
  /// The group that appears at `point`. In a container that is often its own.
  std::filesystem::path group;
  std::filesystem::path point;
};

std::vector<Mount> mounts_of(const std::filesystem::path& root, bool is_version2) {
  std::vector<Mount> mounts;
  std::ifstream table(root / "proc/self/mountinfo");
  for (std::string line; std::getline(table, line);) {
    std::istringstream fields(line);
    std::string skipped;
    std::string group;
    std::string point;
    std::string type;
    std::string options;
    fields >> skipped >> skipped >> skipped >> group >> point;
    while (fields >> skipped && skipped != "-") {
    }
    fields >> type >> skipped >> options;
    if (is_version2 ? type == "cgroup2" : type == "cgroup" && lists_cpu(options))
      mounts.push_back({unescaped(group), root / unescaped(point).relative_path()});
  }
  return mounts;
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
    if (!controllers.empty() && !lists_cpu(controllers)) continue;
    for (const Mount& mount : mounts_of(root, controllers.empty())) {
      auto group = std::filesystem::path(path).lexically_relative(mount.group);
      if (!group.empty() && *group.begin() == "..") continue;
      for (;; group = group.parent_path()) {
        const std::optional<int> quota = quota_of_group(mount.point / group);
        if (quota && (!smallest || *quota < *smallest)) smallest = quota;
        if (group.empty()) break;
      }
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
