#include "runtime/opencl/binary.h"

#include <set>

#include "base/error.h"

namespace sessile::runtime::opencl {
namespace {

// OpenCL's numbers.
constexpr int kBuildFailure = -11;
constexpr unsigned kBinarySizes = 0x1165;
constexpr unsigned kBinaries = 0x1166;
constexpr unsigned kBuildLog = 0x1183;
constexpr unsigned kKernelGroupSize = 0x11b0;

int build_for(const Context& context, const Owned& program, const std::string& options) {
  return api().build_program(program.get(), 1, &context.device().handle, options.c_str(), nullptr,
                             nullptr);
}

/// Nothing if the driver no longer takes these bytes.
Owned from_bytes(const Context& context, const std::string& bytes, const std::string& options) {
  const char* start = bytes.data();
  const size_t size = bytes.size();
  int status = 0;
  Handle handle = api().create_from_binary(context.handle(), 1, &context.device().handle, &size,
                                           &start, nullptr, &status);
  if (status != 0) return nullptr;
  const Owned program(handle, api().release_program);
  return build_for(context, program, options) == 0 ? program : nullptr;
}

Owned from_source(const Context& context, const std::string& source, const std::string& options) {
  const char* start = source.c_str();
  Owned program(
      create("create a program", api().create_from_source, context.handle(), 1, &start, nullptr),
      api().release_program);
  const int status = build_for(context, program, options);
  if (status == kBuildFailure) {
    fail("opencl: the compiler of {} refuses the kernels:\n{:.2000}", context.device().name,
         read_text("read the compiler's log", api().get_build_info, program.get(),
                   context.device().handle, kBuildLog));
  }
  check(status, "build the kernels");
  return program;
}

std::string bytes_of(const Owned& program) {
  constexpr const char* kAction = "read the built kernels";
  size_t size = 0;
  check(api().get_program_info(program.get(), kBinarySizes, sizeof(size), &size, nullptr), kAction);
  std::string bytes(size, '\0');
  char* start = bytes.data();
  check(api().get_program_info(program.get(), kBinaries, sizeof(start), &start, nullptr), kAction);
  return bytes;
}

}  // namespace

Binary build(const DeviceDescription& device, std::string_view prelude,
             const std::vector<Kernel>& kernels, const DiskCache& cache) {
  Binary binary{&Context::of(device)};
  if (kernels.empty()) return binary;
  std::string source(prelude);
  std::set<std::string_view> names;
  for (const Kernel& kernel : kernels) {
    if (names.insert(kernel.name).second) source += '\n' + kernel.source;
  }
  std::string options = "-cl-std=CL1.2 -w";
  if (device.has_exact_division) options += " -cl-fp32-correctly-rounded-divide-sqrt";
  const std::string key =
      "opencl_" + digest_of(fmt::format("{}\n{}\n{}\n{}\n{}", device.platform, device.name,
                                        device.version, options, source));
  if (const auto bytes = cache.find(key))
    binary.program = from_bytes(*binary.context, *bytes, options);
  binary.was_cached = binary.program != nullptr;
  if (binary.was_cached) return binary;
  binary.program = from_source(*binary.context, source, options);
  // Asking for the bytes makes some drivers compile everything once more.
  if (cache.is_enabled()) cache.store(key, bytes_of(binary.program));
  return binary;
}

Owned instantiate(const Binary& binary, const Kernel& kernel) {
  return {create("find a kernel", api().create_kernel, binary.program.get(), kernel.name.c_str()),
          api().release_kernel};
}

int64_t most_threads(const Binary& binary, const Kernel& kernel) {
  size_t most = 0;
  check(api().get_group_info(instantiate(binary, kernel).get(), binary.context->device().handle,
                             kKernelGroupSize, sizeof(most), &most, nullptr),
        "ask for a kernel's limits");
  return static_cast<int64_t>(most);
}

}  // namespace sessile::runtime::opencl
