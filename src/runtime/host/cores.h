#pragma once

#include <filesystem>
#include <optional>

namespace sessile::runtime {

/// How many cores this process may use, by its affinity and its control groups' quotas.
int available_cores();

/// The smallest CPU quota of the process's control groups and their ancestors, in whole cores.
/// `root` is where /proc and /sys are found.
std::optional<int> quota_in_cores(const std::filesystem::path& root = "/");

}  // namespace sessile::runtime
