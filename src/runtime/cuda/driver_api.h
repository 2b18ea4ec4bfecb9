#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace sessile::runtime::cuda {

using Handle = void*;

/// `CUDA_KERNEL_NODE_PARAMS_v1`
struct KernelNode {
  Handle function = nullptr;
  std::array<unsigned, 3> grid{1, 1, 1};
  std::array<unsigned, 3> block{1, 1, 1};
  unsigned shared_bytes = 0;
  void** parameters = nullptr;
  void** extra = nullptr;
};

/// `CUgraphEdgeData`, for an edge whose second kernel may start once the first allows it.
struct OverlappingEdge {
  uint8_t from_port = 1;
  uint8_t to_port = 0;
  uint8_t type = 1;
  std::array<uint8_t, 5> reserved{};
};

/// The part of the CUDA driver's interface that Sessile uses. Each function returns a status.
/// Device addresses are written as pointers, which are passed as the driver's integers are.
struct DriverApi {
  int (*describe)(int status, const char** text);
  int (*count_devices)(int* count);
  int (*get_device)(int* device, int ordinal);
  int (*get_name)(char* name, int length, int device);
  int (*get_attribute)(int* value, int attribute, int device);
  int (*get_memory)(size_t* bytes, int device);
  int (*retain_context)(Handle* context, int device);
  int (*push_context)(Handle context);
  int (*pop_context)(Handle* context);
  int (*load_module)(Handle* module, const void* image);
  int (*unload_module)(Handle module);
  int (*get_function)(Handle* function, Handle module, const char* name);
  int (*set_function_attribute)(Handle function, int attribute, int value);
  int (*allocate)(std::byte** address, size_t bytes);
  int (*free)(std::byte* address);
  int (*allocate_mapped)(std::byte** address, size_t bytes);
  int (*free_mapped)(std::byte* address);
  int (*upload)(std::byte* device, const void* host, size_t bytes, Handle stream);
  int (*download)(void* host, const std::byte* device, size_t bytes, Handle stream);
  int (*copy)(std::byte* target, const std::byte* source, size_t bytes, Handle stream);
  int (*create_stream)(Handle* stream, unsigned flags);
  int (*destroy_stream)(Handle stream);
  int (*synchronize_stream)(Handle stream);
  int (*launch)(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                Handle stream, void** parameters, void** extra);
  int (*create_graph)(Handle* graph, unsigned flags);
  int (*destroy_graph)(Handle graph);
  int (*add_kernel_node)(Handle* node, Handle graph, const Handle* dependencies, size_t count,
                         const KernelNode* kernel);
  int (*add_graph_node)(Handle* node, Handle graph, const Handle* dependencies, size_t count,
                        Handle child);
  /// Null before CUDA 12.3.
  int (*add_edges)(Handle graph, const Handle* from, const Handle* to, const OverlappingEdge* edges,
                   size_t count);
  int (*begin_capture)(Handle stream, int mode);
  int (*end_capture)(Handle stream, Handle* graph);
  int (*instantiate_graph)(Handle* executable, Handle graph, uint64_t flags);
  int (*destroy_executable)(Handle executable);
  int (*launch_graph)(Handle executable, Handle stream);

  /// Raises `Error` unless the status is success. `action` completes "cannot ...".
  void check(int status, const char* action) const;
};

/// Loads and initialises the installed driver. Raises `Error` if there is none, or no GPU.
const DriverApi& installed_driver();

}  // namespace sessile::runtime::cuda
