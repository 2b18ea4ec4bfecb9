#include "backend/gpu/cuda_shim.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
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
using runtime::cuda::KernelNode;

constexpr size_t kMemoryBytes = size_t{1} << 30;

struct HostKernel {
  void (*launch)(unsigned blocks, unsigned threads, unsigned shared_bytes, void** arguments);
  int parameter_count;
};

using HostGraph = std::vector<std::function<void()>>;

struct HostStream {
  HostGraph* captured = nullptr;
};

std::atomic<int> graph_launches = 0;
std::atomic<int> overlapping_edges = 0;

int run(const KernelNode& node) {
  static std::mutex one_kernel;
  const std::lock_guard lock(one_kernel);
  static_cast<const HostKernel*>(node.function)
      ->launch(node.grid[0], node.block[0], node.shared_bytes, node.parameters);
  return 0;
}

int add_node(Handle* node, Handle graph, const Handle* /*after*/, size_t /*count*/,
             const KernelNode* given) {
  std::vector<uint64_t> arguments(static_cast<const HostKernel*>(given->function)->parameter_count);
  for (size_t position = 0; position < arguments.size(); ++position)
    arguments[position] = *static_cast<uint64_t*>(given->parameters[position]);
  static_cast<HostGraph*>(graph)->emplace_back([kernel = *given, arguments]() mutable {
    std::vector<void*> parameters;
    for (uint64_t& argument : arguments) parameters.push_back(&argument);
    kernel.parameters = parameters.data();
    run(kernel);
  });
  *node = graph;
  return 0;
}

int add_graph_node(Handle* node, Handle graph, const Handle* /*after*/, size_t /*count*/,
                   Handle child) {
  std::ranges::copy(*static_cast<HostGraph*>(child),
                    std::back_inserter(*static_cast<HostGraph*>(graph)));
  *node = graph;
  return 0;
}

int launch_graph(Handle graph, Handle /*stream*/) {
  ++graph_launches;
  for (const auto& work : *static_cast<HostGraph*>(graph)) work();
  return 0;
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
  return 0;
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
                          kernel->code.find("group_product") != std::string::npos);
  }
  std::ofstream(folder / "kernels.cpp") << source;
  const std::string command = fmt::format(
      "c++ -std=c++17 -w -O0 -fPIC -shared -fvisibility=hidden "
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
      .create_stream = [](Handle* stream, unsigned) { return *stream = new HostStream, 0; },
      .destroy_stream = [](Handle stream) { return delete static_cast<HostStream*>(stream), 0; },
      .synchronize_stream = kSucceed,
      .launch =
          [](Handle function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned,
             unsigned, unsigned shared_bytes, Handle, void** parameters,
             void**) { return run({function, {blocks}, {threads}, shared_bytes, parameters}); },
      .create_graph = [](Handle* graph, unsigned) { return *graph = new HostGraph, 0; },
      .destroy_graph = kDeleteGraph,
      .add_kernel_node = add_node,
      .add_graph_node = add_graph_node,
      .add_edges = [](auto...) { return ++overlapping_edges, 0; },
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

void enqueue_on_shim(Handle stream, std::function<void()> work) {
  if (HostGraph* graph = static_cast<HostStream*>(stream)->captured) {
    graph->push_back(std::move(work));
  } else {
    work();
  }
}

int shim_graph_launches() { return graph_launches; }

int shim_overlapping_edges() { return overlapping_edges; }

}  // namespace sessile::testing
