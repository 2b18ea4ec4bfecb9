#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "backend/gpu/target.h"
#include "base/cpu_target.h"
#include "driver/model.h"
#include "driver/report/least_work.h"
#include "loop/function.h"
#include "plan/cost/load.h"
#include "runtime/cuda/kernel.h"
#include "runtime/executor.h"
#include "runtime/host/device.h"
#include "runtime/opencl/devices.h"
#include "runtime/opencl/kernel.h"

namespace sessile::driver {

/// What a compilation did, for reports.
struct Statistics {
  std::string target;
  std::string variant;
  int threads = 1;
  int compiled_kernels = 0;
  int cached_kernels = 0;
  std::vector<std::pair<std::string, double>> seconds;  ///< By stage, in order.
  LeastWork least;
  plan::Loads loads;
  std::shared_ptr<plan::Choices> choices = std::make_shared<plan::Choices>();
};

struct Compiled {
  std::unique_ptr<runtime::Executor> executor;
  Statistics statistics;
};

Compiled compile(const graph::Graph& graph, const Options& options);
Compiled compile_for_opencl(const graph::Graph& graph, const Options& options,
                            const runtime::opencl::DeviceDescription& device);

struct CpuProgram {
  runtime::Program program;
  std::vector<std::string> objects;
  LeastWork least;
};

/// The stages for a CPU, which need not be this one, short of linking.
CpuProgram translate_to_cpu(const graph::Graph& graph, const Options& options);

struct CudaProgram {
  runtime::Program program;
  std::vector<runtime::cuda::Kernel> kernels;
  std::vector<loop::Function> functions;
};

/// The stages for CUDA that need neither a GPU nor NVRTC. The kernels are source.
CudaProgram translate_to_cuda(const graph::Graph& graph, const Options& options,
                              const gpu::Target& target);

struct OpenclProgram {
  runtime::Program program;
  std::vector<runtime::opencl::Kernel> kernels;
  std::vector<loop::Function> functions;
};

/// The stages for OpenCL that need no device.
OpenclProgram translate_to_opencl(const graph::Graph& graph, const Options& options,
                                  const gpu::Target& target);

/// With the features that the options let its code use.
CpuTarget chosen_cpu(const Options& options);

}  // namespace sessile::driver
