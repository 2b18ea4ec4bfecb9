#include <algorithm>
#include <ranges>

#include "plan/passes.h"

namespace sessile::plan {
namespace {

std::vector<BufferId> operands_of_control(const Step& step) {
  if (const auto* extent = std::get_if<ReadExtent>(&step)) return {extent->buffer};
  if (const auto* branch = std::get_if<Branch>(&step)) return branch->inputs;
  if (const auto* repeat = std::get_if<Repeat>(&step)) return repeat->inputs;
  return {};
}

/// A scatter counts as reading its buffer, since it must follow the copy of its base.
std::set<BufferId> reads_of(const Kernel& kernel) {
  std::set<BufferId> reads;
  for (const Stage& stage : kernel.stages) {
    reads.merge(reads_of(stage));
    if (stage.is_sequential && !stage.reduction->term) reads.insert(stage.stores[0].buffer);
  }
  return reads;
}

/// Kernels in running order. One that moves later leaves an empty slot behind.
class Timeline {
 public:
  explicit Timeline(const Plan& plan) : plan_(plan), writers_(plan.buffers.size()) {}

  void add_barrier(Step step) {
    slots_.push_back({std::move(step)});
    first_movable_ = slots_.size();
  }

  void add(Kernel kernel, const std::function<bool(Kernel&, const Kernel&)>& merge) {
    const std::set<size_t> producers = producers_of(kernel);
    size_t home = slots_.size();
    for (const size_t producer : std::views::reverse(producers)) {
      Slot& slot = slots_[producer];
      const bool is_latest = producer == *producers.rbegin();
      if (producer < first_movable_ || (!is_latest && slot.is_read)) continue;
      auto& target = std::get<Kernel>(*slot.step);
      if (is_preparation(target, plan_) != is_preparation(kernel, plan_)) continue;
      if (!merge(target, kernel)) continue;
      if (is_latest) {
        home = producer;
      } else {
        kernel = std::move(target);
        slot.step.reset();
      }
      break;
    }
    for (const size_t producer : producers) slots_[producer].is_read |= producer != home;
    for (const Stage& stage : kernel.stages) {
      for (const Store& store : stage.stores) writers_[store.buffer].push_back(home);
    }
    if (home == slots_.size()) slots_.push_back({std::move(kernel)});
  }

  std::vector<Step> finish() && {
    std::vector<Step> steps;
    for (Slot& slot : slots_) {
      if (slot.step) steps.push_back(*std::move(slot.step));
    }
    return steps;
  }

 private:
  struct Slot {
    std::optional<Step> step;
    bool is_read = false;
  };

  std::set<size_t> producers_of(const Kernel& kernel) const {
    std::set<size_t> producers;
    for (const BufferId buffer : reads_of(kernel)) {
      for (const size_t writer : writers_[buffer]) {
        if (slots_[writer].step) producers.insert(writer);
      }
    }
    return producers;
  }

  const Plan& plan_;
  std::vector<Slot> slots_;
  std::vector<std::vector<size_t>> writers_;
  /// Control steps define symbols, so nothing moves across them.
  size_t first_movable_ = 0;
};

}  // namespace

void merge_with_producers(Plan& plan, const std::function<bool(Kernel&, const Kernel&)>& merge) {
  Timeline timeline(plan);
  for (Step& step : plan.steps) {
    if (auto* kernel = std::get_if<Kernel>(&step)) {
      timeline.add(std::move(*kernel), merge);
    } else {
      timeline.add_barrier(std::move(step));
    }
  }
  plan.steps = std::move(timeline).finish();
}

std::vector<int> count_writers(const Plan& plan) {
  std::vector<int> counts(plan.buffers.size());
  for (const Stage* stage : stages_of(plan)) {
    for (const Store& store : stage->stores) ++counts[store.buffer];
  }
  return counts;
}

std::vector<int> count_readers(const Plan& plan) {
  std::vector<int> counts(plan.buffers.size());
  for (const Step& step : plan.steps) {
    for (const BufferId buffer : operands_of_control(step)) ++counts[buffer];
    if (const auto* kernel = std::get_if<Kernel>(&step)) {
      for (const BufferId buffer : reads_of(*kernel)) ++counts[buffer];
    }
  }
  return counts;
}

std::vector<bool> find_dense_buffers(const Plan& plan) {
  std::vector<bool> dense(plan.buffers.size());
  for (const Step& step : plan.steps) {
    for (const BufferId buffer : operands_of_control(step)) dense[buffer] = true;
  }
  for (const Stage* stage : stages_of(plan)) {
    for (const BufferId table : tables_of(*stage)) dense[table] = true;
  }
  return dense;
}

std::optional<Substitution> invert(const Coordinates& coordinates, const Shape& shape,
                                   const Coordinates& values) {
  Substitution solution;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    auto part = sessile::invert(coordinates[axis], shape[axis], values[axis]);
    if (!part) return std::nullopt;
    solution.merge(*part);
    if (!part->empty()) return std::nullopt;  // A variable in two coordinates reads a diagonal.
  }
  return solution;
}

bool is_preparation(const Kernel& kernel, const Plan& plan) {
  return plan.buffers[kernel.stages.back().stores.back().buffer].storage == Storage::prepared;
}

}  // namespace sessile::plan
