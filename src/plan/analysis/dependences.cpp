#include <algorithm>
#include <ranges>

#include "plan/analysis/dependences.h"
#include "runtime/interruption.h"

namespace sessile::plan {
namespace {

std::vector<BufferId> operands_of_control(const Step& step) {
  if (const auto* extent = std::get_if<ReadExtent>(&step)) return {extent->buffer};
  if (const auto* branch = std::get_if<Branch>(&step)) return branch->inputs;
  if (const auto* repeat = std::get_if<Repeat>(&step)) return repeat->inputs;
  return {};
}

/// Kernels in running order. One that moves later leaves an empty slot behind.
class Timeline {
 public:
  explicit Timeline(const Plan& plan)
      : plan_(plan), writers_(plan.buffers.size()), readers_(plan.buffers.size()) {}

  void add_barrier(Step step) {
    slots_.push_back({std::move(step)});
    first_movable_ = slots_.size();
  }

  void add(Kernel kernel, const std::function<bool(Kernel&, const Kernel&)>& merge) {
    const std::set<size_t> producers = slots_of(reads_of(kernel), writers_);
    const std::set<size_t> overwritten = slots_of(updates_of(kernel), readers_);
    std::set<size_t> earlier = producers;
    earlier.insert(overwritten.begin(), overwritten.end());
    // An update comes after all earlier users of its buffer, so it stands for them from here on.
    for (const BufferId buffer : updates_of(kernel)) readers_[buffer] = writers_[buffer] = {};
    size_t home = slots_.size();
    for (const size_t producer : std::views::reverse(producers)) {
      Slot& slot = slots_[producer];
      const bool is_latest = producer == *earlier.rbegin();
      if (producer < first_movable_ || (!is_latest && slot.is_pinned) ||
          overwritten.contains(producer))
        continue;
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
    for (const size_t slot : earlier) slots_[slot].is_pinned |= slot != home;
    for (const BufferId buffer : reads_of(kernel)) {
      readers_[buffer].push_back(home);
      forget_passed(writers_[buffer]);
    }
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
    /// Whether a later kernel has to stay after it.
    bool is_pinned = false;
  };

  using SlotsByBuffer = std::vector<std::vector<size_t>>;

  std::set<size_t> slots_of(const std::set<BufferId>& buffers, const SlotsByBuffer& users) const {
    std::set<size_t> found;
    for (const BufferId buffer : buffers) {
      for (const size_t user : users[buffer]) {
        if (slots_[user].step) found.insert(user);
      }
    }
    return found;
  }

  /// A pinned slot never moves, so what follows a later one follows it too.
  void forget_passed(std::vector<size_t>& users) const {
    if (users.empty()) return;
    const size_t latest = std::ranges::max(users);
    std::erase_if(users, [&](size_t user) {
      return user != latest && (slots_[user].is_pinned || !slots_[user].step);
    });
  }

  const Plan& plan_;
  std::vector<Slot> slots_;
  SlotsByBuffer writers_;
  SlotsByBuffer readers_;
  /// Control steps define symbols, so nothing moves across them.
  size_t first_movable_ = 0;
};

}  // namespace

std::set<BufferId> updates_of(const Kernel& kernel) {
  std::set<BufferId> updates;
  for (const Stage& stage : kernel.stages) {
    for (const Store& store : stage.stores) {
      if (store.is_update) updates.insert(store.buffer);
    }
  }
  return updates;
}

std::set<BufferId> reads_of(const Kernel& kernel) {
  std::set<BufferId> reads = updates_of(kernel);
  for (const Stage& stage : kernel.stages) reads.merge(reads_of(stage));
  return reads;
}

Coordinates at_coordinates(const Coordinates& expressions, const Coordinates& coordinates) {
  Substitution values;
  for (int axis = 0; axis < std::ssize(coordinates); ++axis) values[axis] = coordinates[axis];
  return substitute(expressions, values);
}

void relocate(Stage& stage, BufferId from, BufferId to, const Relocation& relocation) {
  rewrite(stage, {}, [&](const Scalar& node) {
    if (node->kind != ScalarKind::load || node->buffer != from) return node;
    return make_load(node->type, to, relocation(node->indices), tensor_of(*node));
  });
  for (Store& store : stage.stores) {
    if (store.buffer != from) continue;
    store.tensor = tensor_of(store);
    store.buffer = to;
    store.coordinates = relocation(store.coordinates);
  }
}

void merge_with_producers(Plan& plan, const std::function<bool(Kernel&, const Kernel&)>& merge) {
  Timeline timeline(plan);
  for (Step& step : plan.steps) {
    runtime::poll_for_interruption();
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
  for (const Donation& donation : plan.donations) ++counts[donation.output];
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
