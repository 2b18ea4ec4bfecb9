#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace sessile::runtime::cuda {

using Handle = void*;

/// `CUlaunchAttribute`, as one that lets a kernel start once the previous one allows it.
struct EarlyStart {
  int64_t kind = 6;
  std::array<int, 16> value{1};
};

/// `CUlaunchConfig`
struct LaunchShape {
  std::array<unsigned, 3> grid{1, 1, 1};
  std::array<unsigned, 3> block{1, 1, 1};
  unsigned shared_bytes = 0;
  Handle stream = nullptr;
  const EarlyStart* attributes = nullptr;
  unsigned attribute_count = 0;
};

/// `CUDA_MEMCPY2D`, between two places on the device.
struct RowCopy {
  struct Side {
    size_t first_byte = 0;
    size_t first_row = 0;
    int memory_kind = 2;
    void* host = nullptr;
    std::byte* start = nullptr;
    Handle array = nullptr;
    int64_t pitch = 0;
  };

  Side source;
  Side target;
  int64_t bytes = 0;
  int64_t count = 0;
};

/// `CUtensorMap`
struct alignas(128) EncodedMap {
  std::array<uint64_t, 16> words{};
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
  int (*copy_rows)(const RowCopy* copy, Handle stream);
  int (*create_stream)(Handle* stream, unsigned flags);
  int (*destroy_stream)(Handle stream);
  int (*synchronize_stream)(Handle stream);
  int (*synchronize_context)();
  int (*create_event)(Handle* event, unsigned flags);
  int (*destroy_event)(Handle event);
  int (*record_event)(Handle event, Handle stream);
  int (*query_event)(Handle event);
  int (*await_event)(Handle stream, Handle event, unsigned flags);
  int (*encode_map)(EncodedMap* map, int type, unsigned rank, void* address, const uint64_t* sizes,
                    const uint64_t* strides, const unsigned* tile, const unsigned* steps,
                    int interleaving, int swizzle, int promotion, int fill);
  int (*launch)(const LaunchShape* shape, Handle function, void** parameters, void** extra);
  int (*destroy_graph)(Handle graph);
  int (*exchange_capture_mode)(int* mode);
  int (*is_capturing)(Handle stream, int* status);
  int (*begin_capture)(Handle stream, int mode);
  int (*end_capture)(Handle stream, Handle* graph);
  int (*instantiate_graph)(Handle* executable, Handle graph, uint64_t flags);
  int (*destroy_executable)(Handle executable);
  int (*launch_graph)(Handle executable, Handle stream);
  /// Whether graphs can hold kernels that start early, as they can from CUDA 12.3 on.
  bool can_overlap = true;

  /// Raises `Error` unless the status is success. `action` completes "cannot ...".
  void check(int status, const char* action) const;
};

/// Loads and initialises the installed driver. Raises `Error` if there is none, or no GPU.
const DriverApi& installed_driver();

}  // namespace sessile::runtime::cuda
