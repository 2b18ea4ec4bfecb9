#include "backend/cpu/schedule.h"

#include <algorithm>

#include "backend/cpu/code_products.h"
#include "backend/cpu/codegen/dot_products.h"
#include "backend/cpu/elementwise.h"
#include "backend/cpu/reduction.h"
#include "backend/cpu/tasks.h"
#include "plan/algorithms/widening.h"
#include "plan/analysis/access.h"

namespace sessile::cpu {
namespace {

using plan::BufferId;
using plan::Stage;

class TaskEmitter {
 public:
  TaskEmitter(const plan::Kernel& kernel, const plan::Plan& plan, const Machine& machine)
      : kernel_(kernel), plan_(plan), target_(machine.target), builder_(plan) {
    builder_.shuffle_loads();
    for (const Stage& stage : kernel.stages)
      products_.push_back(as_product(kernel, stage, plan, target_));
    std::vector<std::optional<Product>> usual = products_;
    for (size_t position = 0; position < usual.size(); ++position) {
      if (kernel.stages[position].is_fallback) usual[position].reset();
    }
    tasks_ = cut_into_tasks(kernel, usual, plan, machine);
  }

  loop::Launch emit() && {
    const Tile& bundle = tasks_.bundle;
    builder_.bind(bundle.outer, builder_.task());
    for (size_t position = 0; position < tasks_.stages.size(); ++position) place_stores(position);
    builder_.loops({&bundle.inner, 1}, [&] {
      builder_.bind_digits(tasks_.variables, builder_.index(bundle.value));
      const plan::Stream& stream = kernel_.stream;
      emit_stages(0, stream.begin);
      builder_.loops({&stream.block, 1}, [&] { emit_stages(stream.begin, stream.end); });
      emit_stages(stream.end, tasks_.stages.size());
    });
    loop::Launch launch = std::move(builder_).finish(extent_of(bundle.outer));
    for (Expr& scalar : launch.scalars) scalar = tasks_.sizes.spelled_out(scalar);
    launch.tasks = tasks_.sizes.spelled_out(launch.tasks);
    launch.scratch_bytes = tasks_.sizes.spelled_out(launch.scratch_bytes);
    launch.reason = tasks_.reason;
    return launch;
  }

 private:
  /// A local buffer that an elementwise stage reads last, each element where it writes the store's.
  std::optional<BufferId> overwritable(size_t position, const plan::Store& store) const {
    const Stage& stage = tasks_.stages[position];
    if (stage.reduction) return std::nullopt;
    const std::vector<plan::Scalar> loads = plan::loads_of(roots_of(stage));
    for (const plan::Scalar& load : loads) {
      const auto is_read = [&](const Stage& later) {
        return reads_of(later).contains(load->buffer);
      };
      const auto placed = placed_at_.find(load->buffer);
      const bool is_carried = placed != placed_at_.end() && placed->second < kernel_.stream.begin;
      if (placed != placed_at_.end() && !is_carried && load->type == store.value->type &&
          plan_.buffers[load->buffer].shape == plan_.buffers[store.buffer].shape &&
          std::ranges::none_of(std::span(tasks_.stages).subspan(position + 1), is_read) &&
          std::ranges::all_of(loads, [&](const plan::Scalar& other) {
            return other->buffer != load->buffer || other->indices == store.coordinates;
          })) {
        return load->buffer;
      }
    }
    return std::nullopt;
  }

  void place_stores(size_t position) {
    for (const plan::Store& store : tasks_.stages[position].stores) {
      const plan::Buffer& buffer = plan_.buffers[store.buffer];
      // The kernel's own stages would fetch the elements back from memory.
      const auto is_read = [&](const Stage& stage) {
        return reads_of(stage).contains(store.buffer);
      };
      if (exceeds_caches(buffer, target_) && !store.is_update && !is_donated(store.buffer) &&
          std::ranges::none_of(tasks_.stages, is_read)) {
        builder_.bypass_caches(store.buffer);
      }
      if (buffer.storage != plan::Storage::local || placed_at_.contains(store.buffer)) continue;
      const auto dead = overwritable(position, store);
      builder_.place(
          store.buffer,
          dead ? builder_.pointer_to(*dead)
               : builder_.reserve(buffer.type, element_count(buffer.shape) * tasks_.shared_count));
      if (dead) placed_at_.erase(*dead);
      placed_at_[store.buffer] = position;
    }
  }

  bool is_donated(BufferId buffer) const {
    return std::ranges::count(plan_.donations, buffer, &plan::Donation::output) > 0;
  }

  void emit_stages(size_t begin, size_t end) {
    for (size_t position = begin; position < end; ++position) {
      emit_stage(tasks_.stages[position], products_[position]);
      const auto gate = kernel_.stream.gates.find(position);
      if (gate == kernel_.stream.gates.end()) continue;
      builder_.branch(any_row(gate->second), [&] { emit_stages(position + 1, end); });
      return;
    }
  }

  Value any_row(BufferId flags) {
    const Value any = builder_.variable(builder_.literal({ElementType::boolean, 0}));
    builder_.loops({&tasks_.row, 1}, [&] {
      const Value flag = builder_.load_from(flags, tasks_.row);
      builder_.write(any, builder_.apply(Operation::bitwise_or, {builder_.read(any), flag}));
    });
    return builder_.read(any);
  }

  void emit_stage(Stage stage, const std::optional<Product>& product) {
    // Each step of a scan waits for the one before, so float64 costs it little.
    widen_accumulator(stage, true);
    if (!stage.reduction) {
      emit_elementwise(builder_, stage, lane_variable(stage), target_);
    } else if (stage.is_sequential) {
      emit_sequential(builder_, stage, target_);
    } else if (product && product->multiplies_codes) {
      emit_code_product(builder_, stage, *product, target_);
    } else if (product) {
      emit_product(builder_, stage, *product, target_);
    } else if (reduces_along_memory(stage, plan_)) {
      emit_row_reduction(builder_, stage, target_);
    } else {
      emit_column_reduction(builder_, stage, target_);
    }
  }

  const plan::Kernel& kernel_;
  const plan::Plan& plan_;
  const CpuTarget& target_;
  KernelBuilder builder_;
  std::vector<std::optional<Product>> products_;
  Tasks tasks_;
  /// The local buffers that hold a place, with the stage that first writes each.
  std::map<BufferId, size_t> placed_at_;
};

}  // namespace

plan::Options planner_options(const Machine& machine) {
  plan::Options options;
  options.hardware = hardware_of(machine.target);
  options.hardware.workers = machine.threads;
  options.hardware.launch_seconds /= machine.shrinkage;
  options.hardware.call_seconds /= machine.shrinkage;
  options.keep_alternatives = true;
  options.convert_operands = false;
  options.use_winograd = true;
  options.stream_softmax = true;
  options.multiply_pairs = true;
  options.decode_weights = true;
  using enum ElementType;
  const auto has = [&](ElementType sum, ElementType left, ElementType right) {
    return find_dot_product(machine.target.features, sum, left, right) != nullptr;
  };
  options.multiply_codes = has(int32, int8, uint32) || has(int16, int8, uint32);
  options.activation_byte = has(int32, int8, int8) ? int8 : uint8;
  options.multiply_bytes = has(int32, options.activation_byte, int8);
  options.multiply_bfloat16 = has(float32, bfloat16, bfloat16);
  return options;
}

loop::Launch lower(const plan::Kernel& kernel, const plan::Plan& plan, const Machine& machine) {
  return TaskEmitter(kernel, plan, machine).emit();
}

}  // namespace sessile::cpu
