// A model lists its operators in any order that respects their inputs. Running each kernel just
// before it is needed often keeps less alive, and is taken when it does.

#include <algorithm>
#include <numeric>

#include "plan/analysis/dependences.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

using Order = std::vector<size_t>;

/// Past this, later readers wait for an earlier reader instead, which keeps the graph sparse.
constexpr size_t kMostWriters = 16;

class Orderer {
 public:
  Orderer(const Plan& plan, std::span<const Step> steps)
      : plan_(plan), needs_(steps.size()), uses_(steps.size()) {
    std::map<BufferId, Order> writers;
    std::map<BufferId, Order> readers;
    for (size_t position = 0; position < steps.size(); ++position) {
      const auto& kernel = std::get<Kernel>(steps[position]);
      for (const BufferId buffer : updates_of(kernel))
        needs_[position].insert(readers[buffer].begin(), readers[buffer].end());
      uses_[position] = reads_of(kernel);
      for (const BufferId buffer : uses_[position]) {
        needs_[position].insert(writers[buffer].begin(), writers[buffer].end());
        readers[buffer].push_back(position);
        if (writers[buffer].size() > kMostWriters) writers[buffer] = {position};
      }
      // An update waits for all earlier users of its buffer, so it stands for them from here on.
      for (const BufferId buffer : updates_of(kernel))
        readers[buffer] = writers[buffer] = {position};
      for (const Stage& stage : kernel.stages) {
        for (const Store& store : stage.stores) {
          if (writers[store.buffer].empty() || writers[store.buffer].back() != position)
            writers[store.buffer].push_back(position);
          uses_[position].insert(store.buffer);
        }
      }
    }
  }

  Order best() const {
    Order given(needs_.size());
    std::iota(given.begin(), given.end(), 0);
    Order lazy = on_demand();
    return peak(lazy) < peak(given) ? lazy : given;
  }

 private:
  int64_t bytes_of(BufferId id) const {
    const Buffer& buffer = plan_.buffers[id];
    return buffer.storage == Storage::workspace
               ? estimate(element_count(buffer.shape)) * size_of(buffer.type)
               : 0;
  }

  /// Depth first from the kernels that nothing needs. Among a kernel's inputs, the one at the end
  /// of the longest chain goes first, so that the others do not wait in memory meanwhile.
  Order on_demand() const {
    std::vector<int> depths(needs_.size());
    std::vector<bool> is_needed(needs_.size());
    for (size_t position = 0; position < needs_.size(); ++position) {
      for (const size_t need : needs_[position]) {
        depths[position] = std::max(depths[position], depths[need] + 1);
        is_needed[need] = true;
      }
    }
    Order pending;
    for (size_t position = needs_.size(); position-- > 0;) {
      if (!is_needed[position]) pending.push_back(position);
    }
    Order order;
    enum class State : uint8_t { unseen, expanded, placed };
    std::vector<State> states(needs_.size());
    while (!pending.empty()) {
      const size_t position = pending.back();
      if (states[position] == State::unseen) {
        states[position] = State::expanded;
        Order needs(needs_[position].rbegin(), needs_[position].rend());
        std::ranges::stable_sort(needs, {}, [&](size_t need) { return depths[need]; });
        pending.insert(pending.end(), needs.begin(), needs.end());
        continue;
      }
      if (states[position] == State::expanded) order.push_back(position);
      states[position] = State::placed;
      pending.pop_back();
    }
    return order;
  }

  int64_t peak(const Order& order) const {
    std::map<BufferId, std::pair<size_t, size_t>> lives;
    for (size_t time = 0; time < order.size(); ++time) {
      for (const BufferId buffer : uses_[order[time]])
        lives.try_emplace(buffer, time, time).first->second.second = time;
    }
    std::vector<int64_t> live(order.size() + 1);
    for (const auto& [buffer, life] : lives) {
      live[life.first] += bytes_of(buffer);
      live[life.second + 1] -= bytes_of(buffer);
    }
    std::partial_sum(live.begin(), live.end(), live.begin());
    return std::ranges::max(live);
  }

  const Plan& plan_;
  std::vector<std::set<size_t>> needs_;
  std::vector<std::set<BufferId>> uses_;
};

}  // namespace

void order_for_memory(Plan& plan) {
  const auto is_kernel = [](const Step& step) { return std::holds_alternative<Kernel>(step); };
  for (auto begin = plan.steps.begin(); begin != plan.steps.end();) {
    const auto end = std::find_if_not(begin, plan.steps.end(), is_kernel);
    const std::span<Step> run(begin, end);
    std::vector<Step> ordered;
    for (const size_t position : Orderer(plan, run).best())
      ordered.push_back(std::move(run[position]));
    std::ranges::move(ordered, begin);
    begin = std::find_if(end, plan.steps.end(), is_kernel);
  }
}

}  // namespace sessile::plan
