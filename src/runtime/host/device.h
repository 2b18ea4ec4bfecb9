#pragma once

#include <memory>
#include <vector>

#include "runtime/device.h"
#include "runtime/host/thread_pool.h"

namespace sessile::runtime {

/// Generated code depends on this layout. The task that raises the flag writes the rest.
struct FaultRecord {
  int64_t is_raised = 0;
  int64_t index = 0;
  int64_t extent = 0;
};

/// Runs one task. `scratch` is the running thread's own.
using HostKernel = void (*)(std::byte* const* buffers, const int64_t* scalars, int64_t task,
                            std::byte* scratch, FaultRecord* fault);

struct HostKernels {
  std::vector<HostKernel> functions;
  std::shared_ptr<void> code;  ///< Keeps the functions in memory.
};

/// Aligned host memory, in huge pages if it is large. Raises `Error` if there is too little.
Memory allocate_on_host(int64_t bytes);

std::shared_ptr<Device> make_host_device(HostKernels kernels, std::shared_ptr<ThreadPool> pool,
                                         std::shared_ptr<Commons> commons = nullptr);

/// A hint for memory from elsewhere that is about to be written whole, and may have no pages yet.
void prefer_huge_pages(std::byte* start, int64_t bytes);

}  // namespace sessile::runtime
