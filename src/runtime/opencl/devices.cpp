#include "runtime/opencl/devices.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"

namespace sessile::runtime::opencl {
namespace {

// OpenCL's numbers.
constexpr int kNoPlatform = -1001;
constexpr uint64_t kAllKinds = 0xffffffff;
constexpr uint64_t kGpuKind = 1 << 2;
constexpr uint64_t kExactDivision = 1 << 7;
constexpr unsigned kPlatformName = 0x0902;
constexpr unsigned kKind = 0x1000;
constexpr unsigned kComputeUnits = 0x1002;
constexpr unsigned kLargestGroup = 0x1004;
constexpr unsigned kLargestBuffer = 0x1010;
constexpr unsigned kFloatFeatures = 0x101b;
constexpr unsigned kGlobalMemory = 0x101f;
constexpr unsigned kLocalMemory = 0x1023;
constexpr unsigned kName = 0x102b;
constexpr unsigned kDriverVersion = 0x102d;
constexpr unsigned kVersion = 0x102f;
constexpr unsigned kExtensions = 0x1030;

DeviceDescription describe(Handle platform, Handle device) {
  constexpr const char* kAction = "describe a device";
  const auto text = [&](unsigned key) {
    return read_text(kAction, api().get_device_info, device, key);
  };
  // Narrower values fill the low bytes.
  const auto number = [&](unsigned key) {
    int64_t value = 0;
    check(api().get_device_info(device, key, sizeof(value), &value, nullptr), kAction);
    return value;
  };
  return {.handle = device,
          .name = text(kName),
          .platform = read_text(kAction, api().get_platform_info, platform, kPlatformName),
          .version = text(kVersion) + ", driver " + text(kDriverVersion),
          .is_gpu = (number(kKind) & kGpuKind) != 0,
          .processors = static_cast<int>(number(kComputeUnits)),
          .memory_bytes = number(kGlobalMemory),
          .largest_buffer_bytes = number(kLargestBuffer),
          .local_bytes = number(kLocalMemory),
          .most_threads = number(kLargestGroup),
          .has_float64 = text(kExtensions).find("cl_khr_fp64") != std::string::npos,
          .has_exact_division = (number(kFloatFeatures) & kExactDivision) != 0};
}

std::vector<DeviceDescription> find_devices() {
  unsigned count = 0;
  const int status = api().get_platforms(0, nullptr, &count);
  if (status != kNoPlatform) check(status, "count the platforms");
  if (count == 0) return {};
  std::vector<Handle> platforms(count);
  check(api().get_platforms(count, platforms.data(), nullptr), "list the platforms");
  std::vector<DeviceDescription> found;
  for (Handle platform : platforms) {
    // A driver whose hardware is absent must not hide the others.
    if (api().get_devices(platform, kAllKinds, 0, nullptr, &count) != 0 || count == 0) continue;
    std::vector<Handle> devices(count);
    check(api().get_devices(platform, kAllKinds, count, devices.data(), nullptr),
          "list the devices");
    for (Handle device : devices) found.push_back(describe(platform, device));
  }
  return found;
}

}  // namespace

const std::vector<DeviceDescription>& installed_devices() {
  static const std::vector<DeviceDescription> kDevices = find_devices();
  return kDevices;
}

const DeviceDescription& choose_device(const std::vector<DeviceDescription>& devices,
                                       std::string_view target) {
  if (devices.empty())
    fail("opencl: no device was found: install the OpenCL driver of a GPU, or PoCL");
  const size_t colon = target.find(':');
  if (colon == std::string_view::npos) {
    const auto gpu = std::ranges::find(devices, true, &DeviceDescription::is_gpu);
    return gpu == devices.end() ? devices[0] : *gpu;
  }
  size_t position = 0;
  const char* last = target.data() + target.size();
  const auto [end, error] = std::from_chars(target.data() + colon + 1, last, position);
  if (error == std::errc() && end == last && position < devices.size()) return devices[position];
  std::string known;
  for (size_t number = 0; number < devices.size(); ++number)
    known +=
        fmt::format("{}'opencl:{}' ({})", number == 0 ? "" : ", ", number, devices[number].name);
  fail("target: there is no device '{}': this machine has {}", target, known);
}

}  // namespace sessile::runtime::opencl
