#include "backend/gpu/cuda_shim.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "backend/gpu/cuda/headers.h"
#include "base/error.h"
#include "runtime/program.h"

namespace sessile::testing {
namespace {

using runtime::cuda::Handle;
using runtime::cuda::LaunchShape;

constexpr size_t kMemoryBytes = size_t{1} << 30;

struct HostKernel {
  /// Gives how many terms Tensor Cores added.
  int64_t (*launch)(unsigned blocks, unsigned threads, unsigned shared_bytes, void** arguments);
  const int* parameter_bytes;  ///< Zero ends the list.
};

using HostGraph = std::vector<std::function<void()>>;

struct HostStream {
  HostGraph* captured = nullptr;
};

std::mutex one_at_a_time;
ShimCounts counts;

int count(int64_t ShimCounts::* counter) {
  const std::scoped_lock lock(one_at_a_time);
  ++(counts.*counter);
  return 0;
}

int launch(const LaunchShape* shape, Handle function, void** given, void** /*extra*/) {
  const auto* kernel = static_cast<const HostKernel*>(function);
  std::vector<runtime::cuda::EncodedMap> arguments;
  for (const int* bytes = kernel->parameter_bytes; *bytes != 0; ++bytes)
    std::memcpy(arguments.emplace_back().words.data(), *given++, *bytes);
  if (shape->attribute_count != 0) count(&ShimCounts::early_starts);
  auto work = [kernel, arguments, shape = *shape]() mutable {
    std::vector<void*> parameters;
    for (auto& argument : arguments) parameters.push_back(&argument);
    const std::scoped_lock lock(one_at_a_time);
    counts.tensor_core_terms +=
        kernel->launch(shape.grid[0], shape.block[0], shape.shared_bytes, parameters.data());
  };
  const auto* stream = static_cast<HostStream*>(shape->stream);
  stream != nullptr && stream->captured != nullptr ? stream->captured->push_back(work) : work();
  return 0;
}

int launch_graph(Handle graph, Handle /*stream*/) {
  for (const auto& work : *static_cast<HostGraph*>(graph)) work();
  return count(&ShimCounts::graph_launches);
}

/// It refuses what the driver's manual forbids.
int encode_map(runtime::cuda::EncodedMap* map, int /*type*/, unsigned /*rank*/, void* address,
               const uint64_t* sizes, const uint64_t* strides, const unsigned* tile,
               const unsigned* /*steps*/, int /*interleaving*/, int /*swizzle*/, int /*promotion*/,
               int /*fill*/) {
  const auto start = reinterpret_cast<uintptr_t>(address);
  map->words = {start, sizes[0], sizes[1], sizes[2], strides[0], strides[1], tile[1]};
  return (start | strides[0] | strides[1]) % 16 != 0 || tile[1] > 256 ? 1 : 0;
}

int release(std::byte* address) {
  ::operator delete(address, std::align_val_t{runtime::kSlotAlignment});
  return 0;
}

/// Those of an H100.
int get_attribute(int* value, int attribute, int /*device*/) {
  static const std::map<int, int> kValues{{16, 132}, {75, 9}, {76, 0}, {97, 227 << 10}};
  *value = kValues.at(attribute);
  return 0;
}

int allocate(std::byte** address, size_t bytes) {
  if (bytes > kMemoryBytes) return 2;
  *address =
      static_cast<std::byte*>(::operator new(bytes, std::align_val_t{runtime::kSlotAlignment}));
  std::memset(*address, 0xff, bytes);
  return count(&ShimCounts::allocations);
}

}  // namespace

void compile_for_shim(const std::vector<runtime::cuda::Kernel*>& kernels) {
  namespace fs = std::filesystem;
  static std::atomic<int> count = 0;
  const fs::path folder =
      fs::temp_directory_path() / fmt::format("sessile_shim_{}_{}", getpid(), count++);
  fs::create_directories(folder);
  const runtime::cuda::Header& portable = gpu::cuda_headers()[0];
  std::ofstream(folder / portable.name) << portable.text;
  std::string source = "#include \"builtins.cuh\"\n";
  std::set<std::string> names;
  for (const runtime::cuda::Kernel* kernel : kernels) {
    if (!names.insert(kernel->name).second) continue;
    source += fmt::format("{}SHIM_EXPORT({}, {})\n", kernel->code, kernel->name,
                          kernel->code.find("start_signal") != std::string::npos);
  }
  std::ofstream(folder / "kernels.cpp") << source;
  const std::string command = fmt::format(
      "c++ -std=c++17 -w -Wno-psabi -O0 -fPIC -shared -fvisibility=hidden "
      "-fsanitize=alignment,signed-integer-overflow,integer-divide-by-zero "
      "-fsanitize-undefined-trap-on-error -I'{0}' '{1}/kernels.cpp' -o '{1}/kernels.so'",
      SESSILE_SHIM_FOLDER, folder.string());
  ensure(std::system(command.c_str()) == 0, "the kernels do not compile for the host");
  void* library = dlopen((folder / "kernels.so").c_str(), RTLD_NOW);
  ensure(library != nullptr, "the kernels do not load");
  fs::remove_all(folder);
  for (runtime::cuda::Kernel* kernel : kernels)
    kernel->code.assign(reinterpret_cast<const char*>(&library), sizeof(library));
}

const runtime::cuda::DriverApi& shim_driver() {
  constexpr auto kSucceed = [](auto...) { return 0; };
  constexpr auto kCopy = [](auto* to, const auto* from, size_t bytes, Handle) {
    return std::memcpy(to, from, bytes), 0;
  };
  constexpr auto kDeleteGraph = [](Handle graph) {
    return delete static_cast<HostGraph*>(graph), 0;
  };
  static const runtime::cuda::DriverApi kDriver{
      .describe = [](int, const char** text) { return *text = "the shim refuses", 0; },
      .count_devices = [](int* count) { return *count = 1, 0; },
      .get_device = kSucceed,
      .get_name = [](char* name, int length, int) { return std::strncpy(name, "shim", length), 0; },
      .get_attribute = get_attribute,
      .get_memory = [](size_t* bytes, int) { return *bytes = kMemoryBytes, 0; },
      .retain_context = kSucceed,
      .push_context = kSucceed,
      .pop_context = kSucceed,
      .load_module =
          [](Handle* module, const void* image) {
            return std::memcpy(module, image, sizeof(Handle)), 0;
          },
      .unload_module = kSucceed,
      .get_function =
          [](Handle* function, Handle module, const char* name) {
            *function = dlsym(module, fmt::format("{}_on_host", name).c_str());
            return *function == nullptr ? 1 : 0;
          },
      .set_function_attribute = kSucceed,
      .allocate = allocate,
      .free = release,
      .allocate_mapped = allocate,
      .free_mapped = release,
      .upload = kCopy,
      .download = kCopy,
      .copy = kCopy,
      .copy_rows =
          [](const runtime::cuda::RowCopy* copy, Handle) {
            const auto [source, target, bytes, rows] = *copy;
            for (int64_t row = 0; row < rows; ++row)
              std::memcpy(target.start + row * target.pitch, source.start + row * source.pitch,
                          bytes);
            return 0;
          },
      .create_stream = [](Handle* stream, unsigned) { return *stream = new HostStream, 0; },
      .destroy_stream = [](Handle stream) { return delete static_cast<HostStream*>(stream), 0; },
      .synchronize_stream = [](Handle) { return count(&ShimCounts::synchronizations); },
      .synchronize_context = [] { return count(&ShimCounts::synchronizations); },
      .create_event = kSucceed,
      .destroy_event = kSucceed,
      .record_event = kSucceed,
      .query_event = kSucceed,
      .await_event = kSucceed,
      .encode_map = encode_map,
      .launch = launch,
      .destroy_graph = kDeleteGraph,
      .exchange_capture_mode = kSucceed,
      .is_capturing =
          [](Handle stream, int* status) {
            return *status =
                       stream != nullptr && static_cast<HostStream*>(stream)->captured != nullptr,
                   0;
          },
      .begin_capture =
          [](Handle stream, int) {
            return static_cast<HostStream*>(stream)->captured = new HostGraph, 0;
          },
      .end_capture =
          [](Handle stream, Handle* graph) {
            return *graph = std::exchange(static_cast<HostStream*>(stream)->captured, nullptr), 0;
          },
      .instantiate_graph =
          [](Handle* copy, Handle graph, uint64_t) {
            return *copy = new HostGraph(*static_cast<HostGraph*>(graph)), 0;
          },
      .destroy_executable = kDeleteGraph,
      .launch_graph = launch_graph,
  };
  return kDriver;
}

ShimCounts shim_counts() {
  const std::scoped_lock lock(one_at_a_time);
  return counts;
}

}  // namespace sessile::testing
