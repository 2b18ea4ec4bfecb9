#include "base/cpu_target.h"

#include <fmt/format.h>
#include <sys/auxv.h>
#include <unistd.h>

#include <algorithm>

#include "base/error.h"

namespace sessile {
namespace {

std::vector<CpuTarget> variants() {
  const std::string x86 = "x86_64-unknown-linux-gnu";
  const std::string arm = "aarch64-unknown-linux-gnu";
  const std::string avx2 = "+avx2,+fma,+f16c,+bmi,+bmi2";
  const std::string avx512 = avx2 + ",+avx512f,+avx512vl,+avx512bw,+avx512dq";
  return {{"avx512", x86, avx512, 64, 32, true},
          {"avx2", x86, avx2, 32, 16, false},
          {"sse2", x86, "+sse2", 16, 16, false},
          {"neon_dot", arm, "+neon,+dotprod", 16, 32, false},
          {"neon", arm, "+neon", 16, 32, false}};
}

}  // namespace

std::vector<std::string> known_cpu_targets() {
  std::vector<std::string> names;
  for (const CpuTarget& target : variants()) names.push_back(target.name);
  return names;
}

std::vector<std::string> runnable_cpu_targets() {
#if defined(__x86_64__)
  std::vector<std::string> names;
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("f16c") && __builtin_cpu_supports("bmi") &&
                        __builtin_cpu_supports("bmi2");
  if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    names.emplace_back("avx512");
  }
  if (has_avx2) names.emplace_back("avx2");
  names.emplace_back("sse2");
  return names;
#elif defined(__aarch64__)
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) return {"neon_dot", "neon"};
  return {"neon"};
#else
#error "Sessile runs on x86-64 and AArch64"
#endif
}

bool can_run(std::string_view triple, std::string_view features) {
  std::string all = ",";
  for (const std::string& name : runnable_cpu_targets()) {
    const CpuTarget target = cpu_target(name);
    if (target.triple != triple) return false;
    all += target.features + ",";
  }
  for (size_t start = 0, end = 0; start < features.size(); start = end + 1) {
    end = std::min(features.find(',', start), features.size());
    if (all.find(fmt::format(",{},", features.substr(start, end - start))) == std::string::npos)
      return false;
  }
  return true;
}

CpuTarget cpu_target(std::string_view name) {
  const std::vector<CpuTarget> known = variants();
  const auto found = std::ranges::find(known, name, &CpuTarget::name);
  if (found == known.end()) {
    fail("unknown CPU variant '{}': expected one of {}", name,
         fmt::join(known_cpu_targets(), ", "));
  }
  CpuTarget target = *found;
  if (std::ranges::count(runnable_cpu_targets(), name) != 0) {
#if defined(__x86_64__)
    if (name == "avx512" && __builtin_cpu_supports("avx512vnni")) target.features += ",+avx512vnni";
    if (name == "avx512" && __builtin_cpu_supports("avx512bf16")) target.features += ",+avx512bf16";
    if (name == "avx2" && __builtin_cpu_supports("avxvnni")) target.features += ",+avxvnni";
#endif
    // Asking may trap into a hypervisor. Machines that do not say keep the defaults.
    static const int64_t kLevel1 = sysconf(_SC_LEVEL1_DCACHE_SIZE);
    static const int64_t kLevel2 = sysconf(_SC_LEVEL2_CACHE_SIZE);
    if (kLevel1 > 0) target.level1_bytes = kLevel1;
    if (kLevel2 > 0) target.level2_bytes = kLevel2;
  }
  return target;
}

}  // namespace sessile
