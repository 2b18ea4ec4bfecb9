#include "backend/gpu/schedule/side_by_side.h"

#include <algorithm>
#include <set>

#include "backend/gpu/schedule/product.h"

namespace sessile::gpu {
namespace {

using Buffers = std::set<plan::BufferId>;

constexpr size_t kFarthestMove = 32;
constexpr size_t kMostStages = 16;
/// Past OpenCL's 1 KiB of arguments, a launch costs a transfer.
constexpr size_t kMostBuffers = 64;
/// Results that are computed early wait in memory. This is for a move by one kernel.
constexpr int64_t kMostEarlyBytes = 1 << 20;
/// Every block of a launch gets the shared memory of its largest part.
constexpr int64_t kMostLocalBytes = 8 << 10;

bool meet(const Buffers& first, const Buffers& second) {
  return std::ranges::any_of(first, [&](plan::BufferId id) { return second.contains(id); });
}

struct Uses {
  /// An update counts as a read. Other stores never meet at an element.
  Buffers read;
  Buffers written;

  void add(const plan::Stage& stage) {
    read.merge(reads_of(stage));
    for (const plan::Store& store : stage.stores) {
      written.insert(store.buffer);
      if (store.is_update) read.insert(store.buffer);
    }
  }

  bool conflicts_with(const Uses& other) const {
    return meet(read, other.written) || meet(written, other.read);
  }

  size_t count() const { return read.size() + written.size(); }
};

Uses uses_of(const plan::Kernel& kernel) {
  Uses uses;
  for (const plan::Stage& stage : kernel.stages) uses.add(stage);
  return uses;
}

int64_t bytes_in(plan::Storage storage, const Buffers& buffers, const plan::Plan& plan) {
  int64_t bytes = 0;
  for (const plan::BufferId id : buffers) {
    const plan::Buffer& buffer = plan.buffers[id];
    if (buffer.storage == storage)
      bytes += estimate(element_count(buffer.shape)) * size_of(buffer.type);
  }
  return bytes;
}

bool can_share_a_launch(const plan::Kernel& kernel, const Uses& uses, const plan::Plan& plan,
                        const Target& target) {
  // OpenCL's compilers for CPUs copy code for each barrier in a branch.
  const bool may_have_barriers =
      kernel.stages.size() > 1 || (kernel.stages[0].reduction && !kernel.stages[0].is_sequential);
  return kernel.shared.empty() && (target.has_shuffles() || !may_have_barriers) &&
         bytes_in(plan::Storage::local, uses.written, plan) <= kMostLocalBytes &&
         std::ranges::none_of(kernel.stages,
                              [](const auto& stage) { return as_product(stage).has_value(); });
}

}  // namespace

void join_independent_kernels(plan::Plan& plan, const Target& target) {
  struct Earlier {
    size_t position;
    Uses uses;
    bool can_share;
  };
  std::vector<plan::Step> steps;
  std::vector<Earlier> since_control_flow;
  // The earliest, so that the kernel's readers can move too.
  const auto find_host = [&](const plan::Kernel& kernel, const Uses& uses) {
    Earlier* host = nullptr;
    for (size_t distance = 1; distance <= std::min(kFarthestMove, since_control_flow.size());
         ++distance) {
      Earlier& earlier = since_control_flow[since_control_flow.size() - distance];
      if (earlier.uses.conflicts_with(uses)) break;
      Buffers early = uses.written;
      std::erase_if(early, [&](plan::BufferId id) { return earlier.uses.written.contains(id); });
      if (earlier.can_share &&
          std::get<plan::Kernel>(steps[earlier.position]).condition.holds ==
              kernel.condition.holds &&
          std::get<plan::Kernel>(steps[earlier.position]).stages.size() + kernel.stages.size() <=
              kMostStages &&
          earlier.uses.count() + uses.count() <= kMostBuffers &&
          bytes_in(plan::Storage::workspace, early, plan) <= kMostEarlyBytes / distance) {
        host = &earlier;
      }
    }
    return host;
  };
  for (plan::Step& step : plan.steps) {
    if (const auto* kernel = std::get_if<plan::Kernel>(&step)) {
      const Uses uses = uses_of(*kernel);
      const bool can_share = can_share_a_launch(*kernel, uses, plan, target);
      if (Earlier* host = can_share ? find_host(*kernel, uses) : nullptr) {
        auto& joined = std::get<plan::Kernel>(steps[host->position]);
        for (const plan::Stage& stage : kernel->stages) {
          joined.stages.push_back(stage);
          host->uses.add(stage);
        }
        joined.reason = "independent stages share a launch";
        continue;
      }
      since_control_flow.push_back({steps.size(), uses, can_share});
    } else {
      since_control_flow.clear();
    }
    steps.push_back(std::move(step));
  }
  plan.steps = std::move(steps);
}

std::vector<plan::Kernel> independent_parts(const plan::Kernel& kernel) {
  if (!kernel.shared.empty()) return {kernel};
  std::vector<plan::Kernel> parts;
  for (const plan::Stage& stage : kernel.stages) {
    Uses uses;
    uses.add(stage);
    plan::Kernel joined;
    std::erase_if(parts, [&](const plan::Kernel& part) {
      if (!uses_of(part).conflicts_with(uses)) return false;
      joined.stages.insert(joined.stages.end(), part.stages.begin(), part.stages.end());
      return true;
    });
    joined.stages.push_back(stage);
    parts.push_back(std::move(joined));
  }
  return parts;
}

}  // namespace sessile::gpu
