#include "driver/pipeline.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <chrono>
#include <utility>

#include "backend/cpu/codegen/compiler.h"
#include "backend/cpu/codegen/generate.h"
#include "backend/cpu/schedule.h"
#include "backend/gpu/cuda/generate.h"
#include "backend/gpu/cuda/printer.h"
#include "backend/gpu/opencl/prelude.h"
#include "backend/gpu/opencl/printer.h"
#include "backend/gpu/schedule/schedule.h"
#include "base/error.h"
#include "driver/extensions.h"
#include "driver/lowering.h"
#include "driver/residue.h"
#include "graph/printer.h"
#include "plan/memory/placement.h"
#include "runtime/cuda/gpu.h"
#include "runtime/host/commons.h"
#include "runtime/host/cores.h"
#include "runtime/host/linker.h"
#include "runtime/interruption.h"
#include "runtime/opencl/queue.h"
#include "runtime/widening.h"

namespace sessile::driver {
namespace {

constexpr double kSmallModelBytes = 1 << 20;

/// Times the stages of one compilation, and shows their results to the observer.
class Progress {
 public:
  Progress(const Options& options, Statistics& statistics)
      : options_(options), statistics_(statistics) {}

  Statistics& statistics() const { return statistics_; }

  void finish(std::string_view stage) {
    runtime::poll_for_interruption();
    const Clock::time_point begin = std::exchange(start_, Clock::now());
    statistics_.seconds.emplace_back(stage, std::chrono::duration<double>(start_ - begin).count());
  }

  void show(std::string_view stage, const std::function<std::string()>& text) {
    if (!options_.observer) return;
    options_.observer(stage, text());
    start_ = Clock::now();
  }

  void show_each(std::string_view stage, const std::vector<loop::Function>& functions,
                 const std::function<std::string(const loop::Function&)>& text_of) {
    show(stage, [&] {
      std::string text;
      for (size_t number = 0; number < functions.size(); ++number) {
        text += fmt::format("; kernel {}\n{}\n", number, text_of(functions[number]));
      }
      return text;
    });
  }

 private:
  using Clock = std::chrono::steady_clock;

  const Options& options_;
  Statistics& statistics_;
  Clock::time_point start_ = Clock::now();
};

int thread_count(const Options& options) {
  if (options.threads < 0 || options.threads > runtime::kLargestThreadCount) {
    fail("threads: expected a count from 1 to {}, found {}", runtime::kLargestThreadCount,
         options.threads);
  }
  if (options.threads != 0) return options.threads;
  return std::min(runtime::available_cores(), runtime::kLargestThreadCount);
}

/// What the caller calls the inputs and outputs, whatever the planner named their buffers.
void name_ports(runtime::Program& program, const graph::Graph& graph) {
  for (size_t position = 0; position < program.inputs.size(); ++position) {
    program.slots[program.inputs[position]].name =
        graph[graph.parameters()[position]].as<graph::Parameter>()->name;
  }
  for (size_t position = 0; position < program.outputs.size(); ++position) {
    program.slots[program.outputs[position]].name = graph.outputs()[position].name;
  }
}

double typical_bytes(const runtime::Program& program) {
  double total = 0;
  for (const runtime::Slot& slot : program.slots) {
    double bytes = slot.storage == runtime::Storage::unused ? 0 : size_of(slot.type);
    for (const Expr& extent : slot.shape) bytes *= static_cast<double>(estimate(extent));
    total += bytes;
  }
  return total;
}

plan::Plan make_plan(const graph::Graph& graph, plan::Options planner, const Options& options,
                     const Statistics& statistics) {
  planner.fuse_contractions = planner.fuse_contractions && options.fuse_contractions;
  planner.virtual_tensors = options.virtual_tensors;
  planner.donated = options.donated;
  planner.choices = statistics.choices;
  planner.choices->given = options.schedules;
  if (options.observer) {
    planner.observer = [&](std::string_view pass, const plan::Plan& plan) {
      options.observer(pass, to_string(plan));
      try {
        plan::verify_unfinished(plan);
      } catch (const InternalError& error) {
        throw InternalError(fmt::format("{}, after the pass '{}'", error.what(), pass));
      }
    };
  }
  return plan::make_plan(graph, planner);
}

std::pair<plan::Plan, std::vector<runtime::Extension>> plan_with_room(
    const graph::Graph& graph, const plan::Options& planner, const Options& options,
    const Statistics& statistics) {
  if (const auto extended =
          options.virtual_tensors ? with_room(graph, options.donated) : std::nullopt) {
    Options roomy = options;
    roomy.donated = extended->donated;
    plan::Plan plan = make_plan(extended->graph, planner, roomy, statistics);
    if (is_in_place(plan, *extended)) return {std::move(plan), extended->extensions};
  }
  return {make_plan(graph, planner, options, statistics), {}};
}

CpuProgram translate_to_cpu(const graph::Graph& given, const Options& options,
                            Statistics& statistics, Progress& progress) {
  const auto agreeing = with_agreeing_lengths(given, options.donated);
  const graph::Graph& graph = agreeing ? *agreeing : given;
  cpu::Machine machine{chosen_cpu(options), thread_count(options), options.cpu_shrinkage};
  machine.target.level1_bytes /= machine.shrinkage;
  machine.target.level2_bytes /= machine.shrinkage;
  statistics = {options.target, machine.target.name, machine.threads};
  progress.show("graph", [&] { return to_string(graph); });

  plan::Options planner = cpu::planner_options(machine);
  planner.round_to_bfloat16 = options.bf16;
  planner.successors = options.successors;
  planner.share_weights = options.share_memory;
  auto [plan, extensions] = plan_with_room(graph, planner, options, statistics);
  statistics.least = least_work(graph, plan);
  cpu::pack_operands(plan, machine);
  progress.finish("plan");
  progress.show("plan", [&] { return to_string(plan); });
  plan::verify(plan);

  statistics.loads = loads_of(plan, planner.hardware);
  Lowered lowered = lower_plan(
      plan,
      [&](const plan::Kernel& kernel, const plan::Plan& owner) {
        return cpu::lower(kernel, owner, machine);
      },
      machine.threads);
  plan = {};  // It must not keep the weights alive while they are packed.
  progress.finish("lower");
  progress.show_each("loop", lowered.functions, [](const auto& code) { return to_string(code); });
  progress.show_each("llvm", lowered.functions, [&](const loop::Function& code) {
    return cpu::Compiler(machine.target).compile(code, "kernel", cpu::Compiler::Format::llvm);
  });

  // Getting the compiler's pages back takes milliseconds, which a small model would notice.
  const bool is_large = typical_bytes(lowered.program) > kSmallModelBytes;
  if (is_large) release_compiler_memory();
  std::vector<cpu::Object> objects = cpu::generate(
      lowered.functions, machine.target, DiskCache(options.cache_directory), machine.threads);
  for (const cpu::Object& object : objects) {
    ++(object.was_cached ? statistics.cached_kernels : statistics.compiled_kernels);
  }
  progress.finish("generate");

  add_extensions(lowered.program, extensions);
  name_ports(lowered.program, graph);
  plan::place(lowered.program);
  progress.finish("place");

  CpuProgram result{std::move(lowered.program), {}, statistics.least};
  for (cpu::Object& object : objects) result.objects.push_back(std::move(object.code));
  lowered.functions.clear();
  if (is_large) release_compiler_memory();
  return result;
}

Compiled compile_for_cpu(const graph::Graph& graph, const Options& options) {
  if (const CpuTarget cpu = chosen_cpu(options); !can_run(cpu.triple, cpu.features)) {
    fail("this CPU cannot run '{}' code: expected one of {}", cpu.name,
         fmt::join(runnable_cpu_targets(), ", "));
  }
  Statistics statistics;
  Progress progress(options, statistics);
  auto [program, objects, least] = translate_to_cpu(graph, options, statistics, progress);
  auto device =
      runtime::make_host_device(runtime::link_objects(std::exchange(objects, {})),
                                runtime::ThreadPool::shared(statistics.threads),
                                options.share_memory ? runtime::Commons::of_process() : nullptr);
  progress.finish("link");
  auto executor = std::make_unique<runtime::Executor>(std::move(program), device);
  progress.finish("load");
  return {std::move(executor), std::move(statistics)};
}

Lowered lower_for_gpu(const graph::Graph& given, const Options& options, const gpu::Target& target,
                      Progress& progress) {
  const auto agreeing = with_agreeing_lengths(given, options.donated);
  const graph::Graph& graph = agreeing ? *agreeing : given;
  progress.show("graph", [&] { return to_string(graph); });
  auto [plan, extensions] =
      plan_with_room(graph, gpu::planner_options(target), options, progress.statistics());
  gpu::prepare(plan, target);
  progress.finish("plan");
  progress.show("plan", [&] { return to_string(plan); });
  plan::verify(plan);

  progress.statistics().loads = loads_of(plan, gpu::planner_options(target).hardware);
  const auto lower = [&](const plan::Kernel& kernel, const plan::Plan& owner) {
    return gpu::lower(kernel, owner, target);
  };
  Lowered lowered = lower_plan(plan, lower, thread_count(options));
  progress.finish("lower");
  progress.show_each("loop", lowered.functions, [](const auto& code) { return to_string(code); });

  add_extensions(lowered.program, extensions);
  name_ports(lowered.program, graph);
  plan::place(lowered.program);
  progress.finish("place");
  return lowered;
}

/// `open` builds functions for the same GPU.
std::shared_ptr<runtime::Device> with_wide_indices(
    std::shared_ptr<runtime::Device> device, std::vector<loop::Function> functions,
    const Options& options,
    std::function<std::shared_ptr<runtime::Device>(const std::vector<loop::Function>&)> open) {
  std::vector<int> bounds;
  for (loop::Function& function : functions)
    bounds.push_back(std::exchange(function.bound_scalar, -1));
  return with_widening(
      std::move(device), std::move(bounds),
      options.gpu.value_or(gpu::Target()).largest_narrow_index,
      [functions = std::move(functions), open = std::move(open)] { return open(functions); });
}

gpu::Target scheduled_target(const Options& options, const gpu::Target& real) {
  gpu::Target target = options.gpu.value_or(real);
  if (target.has_group_products()) target.architecture = real.architecture;
  target.shared_bytes = std::min(target.shared_bytes, real.shared_bytes);
  if (options.tf32) target.allows_tf32 = true;
  return target;
}

CudaProgram translate_to_cuda(const graph::Graph& graph, const Options& options, gpu::Target target,
                              Progress& progress) {
  target = scheduled_target(options, target);
  if (target.architecture < gpu::kOldestArchitecture) {
    fail("cuda: expected a GPU of sm_{} or newer, found sm_{}", gpu::kOldestArchitecture,
         target.architecture);
  }
  Lowered lowered = lower_for_gpu(graph, options, target, progress);
  CudaProgram result{std::move(lowered.program)};
  for (const loop::Function& function : lowered.functions)
    result.kernels.push_back(gpu::print_cuda(function));
  progress.show_each("cuda", lowered.functions,
                     [](const auto& code) { return gpu::print_cuda(code).code; });
  result.functions = std::move(lowered.functions);
  return result;
}

Compiled compile_for_cuda(const graph::Graph& graph, const Options& options) {
  const runtime::cuda::DriverApi& driver = runtime::cuda::installed_driver();
  const std::vector<runtime::cuda::GpuDescription> gpus = describe_gpus(driver);
  if (gpus.empty()) fail("cuda: the NVIDIA driver finds no GPU");
  const gpu::Target target{gpus[0].architecture, gpus[0].processors, gpus[0].shared_bytes};
  Statistics statistics{options.target, fmt::format("sm_{}", target.architecture),
                        thread_count(options)};
  Progress progress(options, statistics);
  auto [program, kernels, functions] = translate_to_cuda(graph, options, target, progress);

  statistics.cached_kernels = gpu::generate_cubins(
      kernels, target.architecture, DiskCache(options.cache_directory), statistics.threads);
  statistics.compiled_kernels = static_cast<int>(kernels.size()) - statistics.cached_kernels;
  progress.finish("generate");
  auto device = with_wide_indices(open_gpu(driver, kernels), std::move(functions), options,
                                  [&driver, target, cache = options.cache_directory,
                                   threads = statistics.threads](const auto& wide) {
                                    std::vector<runtime::cuda::Kernel> printed;
                                    for (const loop::Function& function : wide)
                                      printed.push_back(gpu::print_cuda(function));
                                    gpu::generate_cubins(printed, target.architecture,
                                                         DiskCache(cache), threads);
                                    return open_gpu(driver, printed);
                                  });
  progress.finish("link");
  auto executor = std::make_unique<runtime::Executor>(std::move(program), device);
  progress.finish("load");
  return {std::move(executor), std::move(statistics)};
}

OpenclProgram translate_to_opencl(const graph::Graph& graph, const Options& options,
                                  gpu::Target target, Progress& progress) {
  if (options.gpu) target.processors = options.gpu->processors;
  Lowered lowered = lower_for_gpu(graph, options, target, progress);
  OpenclProgram result{std::move(lowered.program)};
  for (const loop::Function& function : lowered.functions)
    result.kernels.push_back(gpu::print_opencl(function, target));
  progress.show_each("opencl", lowered.functions,
                     [&](const auto& code) { return gpu::print_opencl(code, target).source; });
  result.functions = std::move(lowered.functions);
  return result;
}

/// Larger blocks would cost occupancy even where they are allowed.
gpu::Target target_of(const runtime::opencl::DeviceDescription& device) {
  gpu::Target target = gpu::kOpenclTarget;
  if (device.most_threads < gpu::kFewestThreads || device.local_bytes < target.shared_bytes) {
    fail(
        "opencl: expected work-groups of {} items with {} bytes of local memory, but {} has {} and "
        "{}",
        gpu::kFewestThreads, target.shared_bytes, device.name, device.most_threads,
        device.local_bytes);
  }
  target.processors = std::max(device.processors, 1);
  target.most_threads = static_cast<int>(
      std::bit_floor(std::min<uint64_t>(device.most_threads, target.most_threads)));
  target.has_float64 = device.has_float64;
  return target;
}

}  // namespace

Compiled compile_for_opencl(const graph::Graph& graph, const Options& options,
                            const runtime::opencl::DeviceDescription& device) {
  // Only a built kernel tells how large its work-groups may be, which its registers decide.
  for (gpu::Target target = target_of(device);; target.most_threads /= 2) {
    Statistics statistics{options.target, device.name, thread_count(options)};
    Progress progress(options, statistics);
    auto [program, kernels, functions] = translate_to_opencl(graph, options, target, progress);

    const runtime::opencl::Binary binary =
        build(device, gpu::opencl_prelude(), kernels, DiskCache(options.cache_directory));
    const auto refused = std::ranges::find_if(
        kernels, [&](const auto& kernel) { return kernel.threads > most_threads(binary, kernel); });
    if (refused != kernels.end()) {
      if (target.most_threads > gpu::kFewestThreads) continue;
      fail("opencl: a kernel needs work-groups of {} items, but {} allows it {}", refused->threads,
           device.name, most_threads(binary, *refused));
    }
    (binary.was_cached ? statistics.cached_kernels : statistics.compiled_kernels) =
        static_cast<int>(kernels.size());
    progress.finish("generate");
    auto opened = with_wide_indices(
        open_device(binary, std::move(kernels)), std::move(functions), options,
        [device, target, cache = options.cache_directory](const auto& wide) {
          std::vector<runtime::opencl::Kernel> printed;
          for (const loop::Function& function : wide)
            printed.push_back(gpu::print_opencl(function, target));
          return open_device(build(device, gpu::opencl_prelude(), printed, DiskCache(cache)),
                             printed);
        });
    progress.finish("link");
    auto executor = std::make_unique<runtime::Executor>(std::move(program), opened);
    progress.finish("load");
    return {std::move(executor), std::move(statistics)};
  }
}

CpuTarget chosen_cpu(const Options& options) {
  CpuTarget target =
      cpu_target(options.cpu_variant.empty() ? runnable_cpu_targets()[0] : options.cpu_variant);
  // Those instructions take subnormal numbers as zero, and saved code should not need them.
  constexpr std::string_view kBfloat16 = ",+avx512bf16";
  if (const size_t at = target.features.find(kBfloat16); at != std::string::npos && !options.bf16)
    target.features.erase(at, kBfloat16.size());
  return target;
}

CpuProgram translate_to_cpu(const graph::Graph& graph, const Options& options) {
  Statistics statistics;
  Progress progress(options, statistics);
  return translate_to_cpu(graph, options, statistics, progress);
}

OpenclProgram translate_to_opencl(const graph::Graph& graph, const Options& options,
                                  const gpu::Target& target) {
  Statistics statistics;
  Progress progress(options, statistics);
  return translate_to_opencl(graph, options, target, progress);
}

CudaProgram translate_to_cuda(const graph::Graph& graph, const Options& options,
                              const gpu::Target& target) {
  Statistics statistics;
  Progress progress(options, statistics);
  return translate_to_cuda(graph, options, target, progress);
}

Compiled compile(const graph::Graph& graph, const Options& options) {
  for (int position : options.donated) {
    if (position < 0 || position >= std::ssize(graph.parameters())) {
      fail("donate: the model has {} inputs, and none at position {}", graph.parameters().size(),
           position);
    }
  }
  if (options.target == "cpu") return compile_for_cpu(graph, options);
  if (options.target == "cuda") return compile_for_cuda(graph, options);
  if (options.target == "opencl" || options.target.starts_with("opencl:")) {
    return compile_for_opencl(graph, options,
                              choose_device(runtime::opencl::installed_devices(), options.target));
  }
  fail("target: expected 'cpu', 'cuda', 'opencl' or 'opencl:N', found '{}'", options.target);
}

}  // namespace sessile::driver
