#include "backend/isa/compiler/schedule/search.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace sessile::isa {
namespace {

/// After one that fits.
constexpr int kMostSchedules = 12;
constexpr int64_t kSmallestHalf = 16;
/// A schedule this close to its bound is not worth a shallower fusion.
constexpr double kNearEnough = 1.02;

/// Each way to lay an instruction's result over the node's axes, cut to their sizes or padded.
/// `extra` of its axes may go unused beyond those that must.
std::vector<Tiling> tilings_for(const Repertoire& repertoire, const graph::TensorType& type,
                                size_t extra) {
  std::vector<int> axes;
  for (auto axis = static_cast<int>(type.shape.size()); axis-- > 0;) {
    if (type.shape[axis] != 1) axes.push_back(axis);
  }
  std::vector<Tiling> all;
  std::set<Tiling> seen;
  for (const std::vector<int64_t>& shape : repertoire.tile_shapes(type.element)) {
    const std::function<void(const Tiling&, size_t, size_t)> extend =
        [&](const Tiling& inner, size_t left, size_t spare) {
          if (left == 0) {
            if (seen.insert(inner).second) all.push_back(inner);
            return;
          }
          const int64_t extent = shape[left - 1];
          const auto with = [&](int axis, int64_t size) {
            Tiling tiling = inner;
            tiling.insert(tiling.begin(), {axis, size});
            return tiling;
          };
          for (const int axis : axes) {
            if (std::ranges::count(inner, axis, &Tiling::value_type::first) != 0) continue;
            const int64_t size = type.shape[axis].offset();
            extend(with(axis, std::min(extent, size)), left - 1, spare);
            if (size < extent && repertoire.is_rigid(extent))
              extend(with(axis, extent), left - 1, spare);
          }
          if (spare == 0) return;
          extend(inner, left - 1, spare - 1);
          if (repertoire.is_rigid(extent)) extend(with(-1, extent), left - 1, spare - 1);
        };
    extend({}, shape.size(), shape.size() - std::min(shape.size(), axes.size()) + extra);
  }
  return all;
}

/// Gives each register that two tasks contend for to the first of them.
Restraint with_claims(Restraint restraint, const Selected& kernel) {
  std::map<int, int64_t> first;
  for (const Task& task : kernel.tasks) {
    for (size_t position = 0; task.usage != nullptr && position < task.usage->registers.size();
         ++position) {
      const int target = task.usage->registers[position];
      const int64_t value = task.variants[0].values[target];
      if (first.try_emplace(target, value).first->second != value)
        restraint.claims.try_emplace(target, first[target]);
    }
  }
  return restraint;
}

class Search {
 public:
  Search(const Market& market, Guesser& guesser, NodeId root, const Price& on_host, int64_t budget)
      : market_(market), root_(root), selector_(market, guesser, root, budget), limit_(on_host) {}

  Found run() && {
    propose_tilings(0);
    if (sufficient_.empty()) propose_tilings(1);
    for (int schedules = 0; !waiting_.empty() && schedules < kMostSchedules;) {
      auto entry = waiting_.extract(waiting_.begin());
      if (!is_better(entry.key())) {
        note(Found::Obstacle::no_gain);
        break;
      }
      try_candidate(std::move(entry.mapped()));
      schedules += found_.best ? 1 : 0;
    }
    return std::move(found_);
  }

 private:
  struct Candidate {
    Tiling tiling;
    Restraint restraint;
    Selected kernel;
  };

  void propose_tilings(size_t extra) {
    std::vector<Tiling> tilings =
        tilings_for(market_.repertoire, market_.terms.graph()[root_].type, extra);
    std::ranges::stable_sort(tilings, {}, [&](const Tiling& tiling) { return padding_of(tiling); });
    for (const Tiling& tiling : tilings) {
      const auto only_pads = [&](const Tiling& other) {
        return std::ranges::equal(tiling, other, [&](const auto& digit, const auto& smaller) {
          return digit.first == smaller.first && digit.second >= smaller.second &&
                 (digit == smaller || smaller.second >= size_along(digit.first));
        });
      };
      if (std::ranges::none_of(sufficient_, only_pads)) propose(tiling, {});
    }
  }

  bool is_worth_halving(int64_t size, bool is_too_large) const {
    return size >= 2 * (is_too_large && !found_.best ? 1 : kSmallestHalf);
  }

  /// The largest results may leave no room for operands.
  void propose_fewer_rows(Tiling tiling, const Restraint& restraint, bool is_too_large) {
    if (tiling.empty() || !is_worth_halving(tiling[0].second, is_too_large)) return;
    tiling[0].second = std::bit_ceil(static_cast<uint64_t>(tiling[0].second)) / 2;
    propose(tiling, restraint);
  }

  int64_t size_along(int axis) const {
    return axis < 0 ? 1 : market_.terms.graph()[root_].type.shape[axis].offset();
  }

  int64_t padding_of(const Tiling& tiling) const {
    int64_t padding = 0;
    for (const auto& [axis, extent] : tiling)
      padding += std::max<int64_t>(extent - size_along(axis), 0);
    return padding;
  }

  bool leaves_nothing_to_gain(const Selected& kernel) const {
    for (const Task& task : kernel.tasks) {
      for (size_t port = 0; port + 1 < task.accesses.size(); ++port) {
        const NodeId node = task.accesses[port] ? task.accesses[port]->stored.node : -1;
        if (node >= 0 && market_.supplies[node].might_be_fused) return false;
      }
    }
    return !kernel.tasks.empty();
  }

  void note(Found::Obstacle obstacle) { found_.obstacle = std::max(found_.obstacle, obstacle); }

  Price total(Price own, const Needs& needs) const { return own += market_.price_of(needs, root_); }

  bool is_better(Price price) const {
    price.cost *= 1 + 1e-9;
    return price < limit_;
  }

  void propose(const Tiling& tiling, const Restraint& restraint) {
    if (found_.obstacle == Found::Obstacle::out_of_budget ||
        !proposed_.emplace(tiling, restraint).second)
      return;
    try {
      std::optional<Selected> kernel = select_kernel(selector_, tiling, restraint);
      if (!kernel) return propose_fewer_rows(tiling, restraint, false);
      if (leaves_nothing_to_gain(*kernel)) sufficient_.push_back(tiling);
      // Rounded, so that candidates of one price keep the order of their tilings.
      Price bound = total(kernel->price, kernel->needs);
      int exponent = 0;
      const double fraction = std::frexp(bound.cost, &exponent);
      bound.cost = std::ldexp(std::round(std::ldexp(fraction, 36)), exponent - 36);
      waiting_.emplace(bound, Candidate{tiling, restraint, std::move(*kernel)});
    } catch (const OutOfBudget&) {
      note(Found::Obstacle::out_of_budget);
    }
  }

  void try_candidate(Candidate candidate) {
    auto& [tiling, restraint, kernel] = candidate;
    const std::optional<Schedule> schedule =
        kernel.tasks.empty() ? std::nullopt : make_schedule(kernel, market_.repertoire);
    const int depth = kernel.extent.depth;
    const int64_t chunk = kernel.extent.largest_chunk;
    if (schedule && schedule->cost > kernel.price.cost)
      propose(tiling, with_claims(restraint, kernel));
    if (!schedule || schedule->cost > kNearEnough * kernel.price.cost) {
      if (depth > 1)
        propose(tiling, {std::min(depth - 1, depth * 3 / 4 + 1), restraint.largest_chunk});
      propose_fewer_rows(tiling, restraint, !schedule);
    }
    if (!schedule) {
      note(Found::Obstacle::no_room);
      if (is_worth_halving(chunk, true)) propose(tiling, {restraint.depth, chunk / 2});
      return;
    }
    kernel.price.cost = schedule->cost;
    const Price price = total(kernel.price, kernel.needs);
    if (!is_better(price)) return note(Found::Obstacle::no_gain);
    limit_ = price;
    found_.best = {std::move(kernel), *schedule};
  }

  const Market& market_;
  NodeId root_;
  Selector selector_;
  /// What a kernel must beat.
  Price limit_;
  /// By the least that each can come to.
  std::multimap<Price, Candidate> waiting_;
  std::set<std::pair<Tiling, Restraint>> proposed_;
  /// Tilings that more padding cannot improve on.
  std::vector<Tiling> sufficient_;
  Found found_;
};

}  // namespace

std::vector<Stored> Scheduled::reads() const {
  std::vector<Stored> all;
  for (const Task& task : kernel.tasks) {
    for (size_t port = 0; port + 1 < task.accesses.size(); ++port) {
      if (task.accesses[port]) all.push_back(task.accesses[port]->stored);
    }
  }
  return all;
}

std::set<NodeId> Scheduled::nodes(const graph::Graph& graph) const {
  const std::vector<Stored> sources = reads();
  std::set<NodeId> found;
  for (std::vector<NodeId> pending = {result().node}; !pending.empty();) {
    const NodeId node = pending.back();
    pending.pop_back();
    if (std::ranges::count(sources, node, &Stored::node) == 0 && found.insert(node).second)
      std::ranges::copy(graph[node].inputs, std::back_inserter(pending));
  }
  return found;
}

Found search(const Market& market, Guesser& guesser, NodeId root, const Price& on_host,
             int64_t budget) {
  return Search(market, guesser, root, on_host, budget).run();
}

}  // namespace sessile::isa
