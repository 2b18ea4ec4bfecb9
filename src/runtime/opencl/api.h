#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace sessile::runtime::opencl {

using Handle = void*;
/// An OpenCL object, which is released with its last owner.
using Owned = std::shared_ptr<void>;

/// The part of OpenCL 1.2 that Sessile uses. A status is returned, or put in the last argument.
/// Callbacks, properties and events are always null.
struct Api {
  using Null = const void*;

  int (*get_platforms)(unsigned room, Handle* platforms, unsigned* count);
  int (*get_platform_info)(Handle platform, unsigned key, size_t room, void* value, size_t* size);
  int (*get_devices)(Handle platform, uint64_t kinds, unsigned room, Handle* devices,
                     unsigned* count);
  int (*get_device_info)(Handle device, unsigned key, size_t room, void* value, size_t* size);
  Handle (*create_context)(Null, unsigned count, const Handle* devices, Null, Null, int* status);
  Handle (*create_buffer)(Handle context, uint64_t flags, size_t bytes, Null, int* status);
  int (*release_buffer)(Handle buffer);
  Handle (*create_from_source)(Handle context, unsigned count, const char** texts,
                               const size_t* sizes, int* status);
  Handle (*create_from_binary)(Handle context, unsigned count, const Handle* devices,
                               const size_t* sizes, const char** binaries, Null, int* status);
  int (*build_program)(Handle program, unsigned count, const Handle* devices, const char* options,
                       Null, Null);
  int (*get_build_info)(Handle program, Handle device, unsigned key, size_t room, void* value,
                        size_t* size);
  int (*get_program_info)(Handle program, unsigned key, size_t room, void* value, size_t* size);
  int (*release_program)(Handle program);
  Handle (*create_kernel)(Handle program, const char* name, int* status);
  int (*get_group_info)(Handle kernel, Handle device, unsigned key, size_t room, void* value,
                        size_t* size);
  int (*set_argument)(Handle kernel, unsigned position, size_t bytes, const void* value);
  int (*release_kernel)(Handle kernel);
  Handle (*create_queue)(Handle context, Handle device, uint64_t flags, int* status);
  int (*write)(Handle queue, Handle buffer, unsigned blocks, size_t offset, size_t bytes,
               const void* host, unsigned event_count, Null, Null);
  int (*read)(Handle queue, Handle buffer, unsigned blocks, size_t offset, size_t bytes, void* host,
              unsigned event_count, Null, Null);
  int (*copy)(Handle queue, Handle source, Handle target, size_t source_offset,
              size_t target_offset, size_t bytes, unsigned event_count, Null, Null);
  int (*launch)(Handle queue, Handle kernel, unsigned rank, Null, const size_t* threads,
                const size_t* group_threads, unsigned event_count, Null, Null);
  int (*finish)(Handle queue);
  int (*release_queue)(Handle queue);
};

/// Loads the installed ICD loader. Raises `Error` if there is none.
const Api& api();

/// Raises `Error` unless the status is success. `action` completes "cannot ...".
void check(int status, const char* action);

/// Calls a function that creates an object, and checks its status.
template <typename... Parameters, typename... Arguments>
Handle create(const char* action, Handle (*function)(Parameters...), Arguments... arguments) {
  int status = 0;
  Handle object = function(arguments..., &status);
  check(status, action);
  return object;
}

/// The text that a `get_*_info` function gives for these leading arguments.
template <typename Function, typename... Arguments>
std::string read_text(const char* action, Function function, Arguments... arguments) {
  size_t size = 0;
  check(function(arguments..., 0, nullptr, &size), action);
  std::string text(size, '\0');
  if (size != 0) check(function(arguments..., size, text.data(), nullptr), action);
  text.erase(text.find_last_not_of(std::string_view(" \n\0", 3)) + 1);
  return text;
}

}  // namespace sessile::runtime::opencl
