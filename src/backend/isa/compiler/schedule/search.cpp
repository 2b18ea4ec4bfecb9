#include "backend/isa/compiler/schedule/search.h"

#include <algorithm>
#include <cmath>

#include "backend/isa/compiler/schedule/tilings.h"

namespace sessile::isa {
namespace {

/// For each depth of fusion, once some kernel fits.
constexpr int kMostSchedules = 8;
constexpr size_t kMostRivals = 4;
/// A rival tiling costs at most so many times as much as the best.
constexpr double kRivalry = 1.3;
constexpr int64_t kMostShrinkage = 12;
constexpr int64_t kSmallestHalf = 16;
/// A schedule this close to its bound is not worth a shallower fusion.
constexpr double kNearEnough = 1.02;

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

/// A wide tile is cut into equal pieces, and some widths have only small divisors.
bool has_slivers(const Selected& kernel) {
  return kernel.price.copies > 0 || std::ranges::any_of(kernel.tasks, [](const Task& task) {
           return std::ranges::any_of(task.variants, [](const Variant& variant) {
             return variant.is_across && std::ranges::any_of(variant.sideways, [](int64_t lanes) {
                      return lanes > 0 && lanes < kSmallestHalf;
                    });
           });
         });
}

}  // namespace

class Searcher::Search {
 public:
  Search(Searcher& searcher, const Job& job, const Price& on_host)
      : market_(searcher.market_),
        schedules_(searcher.cheapest_),
        job_(job),
        selector_(market_, searcher.guesser_, job, searcher.budget_),
        limit_(on_host) {}

  /// The unfused kernel comes first, so that no other can cost more, and so that there is one when
  /// the budget ends. Then fusion goes from the whole window down, a reduction at a time.
  Found run() && {
    const graph::Graph& graph = market_.terms.graph();
    const NodeId own = is_product(graph, graph[job_.root]) ? graph[job_.root].inputs[0] : job_.root;
    std::vector<NodeId> firsts;
    bool is_start = true;
    for (NodeId id = std::max(job_.root - kHorizon + 1, 0); id < own; ++id) {
      if (!job_.window[job_.root - id] || graph[id].as<graph::View>() != nullptr) continue;
      if (is_start) firsts.push_back(id);
      is_start = graph[id].as<graph::Reduce>() != nullptr;
    }
    propose_all({own});
    std::vector<Tiling> promising;
    const bool is_plain = !waiting_.empty() && waiting_.begin()->first.host == 0;
    if (is_plain) promising = leading_tilings();
    try_waiting();
    for (const NodeId first : firsts) {
      if (promising.empty()) propose_all({first});
      for (const Tiling& tiling : promising) propose(tiling, {first});
      if (waiting_.empty()) break;
      promising = leading_tilings();
      Price bound = waiting_.begin()->first;
      try_waiting();
      bound.cost *= kNearEnough;
      if (!is_better(bound)) break;
    }
    return std::move(found_);
  }

 private:
  struct Candidate {
    Tiling tiling;
    Restraint restraint;
    Selected kernel;
  };

  const graph::TensorType& type() const { return market_.terms.graph()[job_.source].type; }

  std::vector<Tiling> leading_tilings() const {
    std::vector<Tiling> tilings;
    for (const auto& [bound, candidate] : waiting_) {
      if (tilings.size() < kMostRivals &&
          candidate.kernel.price.cost <= kRivalry * waiting_.begin()->second.kernel.price.cost)
        tilings.push_back(candidate.tiling);
    }
    return tilings;
  }

  void try_waiting() {
    rivals_ = leading_tilings();
    for (int schedules = 0; !waiting_.empty() && schedules < kMostSchedules;) {
      auto entry = waiting_.extract(waiting_.begin());
      if (!is_better(entry.key())) {
        note(Found::Obstacle::no_gain);
        break;
      }
      try_candidate(std::move(entry.mapped()));
      schedules += found_.best ? 1 : 0;
    }
    waiting_.clear();
  }

  void propose_all(const Restraint& restraint) {
    sufficient_.clear();
    for (size_t extra = 0; extra < 2 && sufficient_.empty(); ++extra) {
      std::vector<Tiling> tilings = tilings_for(market_.repertoire, type(), extra);
      std::ranges::stable_sort(tilings, {},
                               [&](const Tiling& tiling) { return padding_of(tiling); });
      for (const Tiling& tiling : tilings) {
        const auto only_pads = [&](const Tiling& other) {
          return std::ranges::equal(tiling, other, [&](const auto& digit, const auto& smaller) {
            return digit.first == smaller.first && digit.second >= smaller.second &&
                   (digit == smaller || smaller.second >= size_along(digit.first));
          });
        };
        if (std::ranges::none_of(sufficient_, only_pads) && !is_dwarfed(tiling))
          propose(tiling, restraint);
      }
    }
  }

  /// Whether the best candidate so far needs nothing from the host, and has far larger tiles.
  bool is_dwarfed(const Tiling& tiling) const {
    if (waiting_.empty()) return false;
    const Candidate& best = waiting_.begin()->second;
    const auto volume = [&](const Tiling& each) {
      int64_t product = 1;
      for (const auto& [axis, extent] : each) product *= std::min(extent, size_along(axis));
      return product;
    };
    return best.kernel.price.copies == 0 && std::ranges::count(sufficient_, best.tiling) != 0 &&
           volume(tiling) * kMostShrinkage < volume(best.tiling);
  }

  int64_t smallest_half(bool is_too_large) const {
    return is_too_large && !found_.best ? 1 : kSmallestHalf;
  }

  /// The largest results may leave no room for operands.
  void propose_fewer_rows(const Tiling& tiling, const Restraint& restraint, bool is_too_large) {
    if (const auto smaller = halved(tiling, 0, smallest_half(is_too_large)))
      propose(*smaller, restraint);
  }

  void propose_narrower(const Tiling& tiling, const Restraint& restraint) {
    if (market_.repertoire.most_lanes() == 0 || tiling.size() < 2) return;
    if (const auto narrower = halved(tiling, tiling.size() - 1, kSmallestHalf))
      propose(*narrower, restraint);
  }

  int64_t size_along(int axis) const { return axis < 0 ? 1 : type().shape[axis].offset(); }

  int64_t padding_of(const Tiling& tiling) const {
    int64_t padding = 0;
    for (const auto& [axis, extent] : tiling)
      padding += std::max<int64_t>(extent - size_along(axis), 0);
    return padding;
  }

  /// Whether it reads nothing that the host computes and that it might have computed itself.
  bool leaves_nothing_to_gain(const Selected& kernel, const Restraint& restraint) const {
    for (const Task& task : kernel.tasks) {
      for (size_t port = 0; port + 1 < task.accesses.size(); ++port) {
        const NodeId node = task.accesses[port] ? task.accesses[port]->stored.node : -1;
        if (node >= 0 && market_.supplies[node].might_be_fused && !market_.supplies[node].layout &&
            selector_.may_compute(node, restraint))
          return false;
      }
    }
    return !kernel.tasks.empty();
  }

  void note(Found::Obstacle obstacle) { found_.obstacle = std::max(found_.obstacle, obstacle); }

  Price total(Price own, const Needs& needs) const {
    return own += market_.price_of(needs, job_.root);
  }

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
      if (!kernel && is_dwarfed(tiling)) return;
      if (!tiling.empty() && size_along(tiling.back().first) % kSmallestHalf != 0 &&
          (!kernel || has_slivers(*kernel)))
        propose_narrower(tiling, restraint);
      if (!kernel) return propose_fewer_rows(tiling, restraint, selector_.lacked_room());
      if (leaves_nothing_to_gain(*kernel, restraint)) sufficient_.push_back(tiling);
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

  std::optional<Schedule> schedule_of(const Selected& kernel) {
    if (kernel.tasks.empty()) return std::nullopt;
    const std::vector<int64_t> key = kernel.fingerprint();
    if (!schedules_.contains(key)) schedules_[key] = make_schedule(kernel, market_.repertoire);
    return schedules_[key];
  }

  /// For a kernel that does not fit, or fits only with tiles loaded or computed again.
  void propose_smaller(const Candidate& candidate, bool is_too_large) {
    const auto& [tiling, restraint, kernel] = candidate;
    const auto with = [&]<typename Field>(Field Restraint::* field, Field value) {
      Restraint narrower = restraint;
      narrower.*field = value;
      narrower.claims.clear();
      propose(tiling, narrower);
    };
    propose_fewer_rows(tiling, restraint, is_too_large);
    if (kernel.extent.may_widen) with(&Restraint::may_widen, false);
    propose_narrower(tiling, restraint);
    if (!is_too_large) return;
    if (kernel.computed.size() > 1)
      with(&Restraint::first, kernel.computed[kernel.computed.size() / 2]);
    if (kernel.extent.largest_chunk >= 2 * smallest_half(true))
      with(&Restraint::largest_chunk, kernel.extent.largest_chunk / 2);
  }

  void try_candidate(Candidate candidate) {
    auto& [tiling, restraint, kernel] = candidate;
    const std::optional<Schedule> schedule = schedule_of(kernel);
    if (schedule && schedule->cost > kernel.price.cost)
      propose(tiling, with_claims(restraint, kernel));
    if (!schedule || schedule->cost > kNearEnough * kernel.price.cost)
      propose_smaller(candidate, !schedule);
    if (!schedule) return note(Found::Obstacle::no_room);
    kernel.price.cost = schedule->cost;
    const Price price = total(kernel.price, kernel.needs);
    if (!is_better(price)) return note(Found::Obstacle::no_gain);
    limit_ = price;
    found_.best = {std::move(kernel), *schedule, job_, tiling, restraint, rivals_};
  }

  const Market& market_;
  Schedules& schedules_;
  const Job& job_;
  Selector selector_;
  /// What a kernel must beat.
  Price limit_;
  /// By the least that each can come to.
  std::multimap<Price, Candidate> waiting_;
  std::set<std::pair<Tiling, Restraint>> proposed_;
  /// Tilings that more padding cannot improve on.
  std::vector<Tiling> sufficient_;
  std::vector<Tiling> rivals_;
  Found found_;
};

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
  for (std::vector<NodeId> pending = {job.source}; !pending.empty();) {
    const NodeId node = pending.back();
    pending.pop_back();
    if (std::ranges::count(sources, node, &Stored::node) == 0 && found.insert(node).second)
      std::ranges::copy(graph[node].inputs, std::back_inserter(pending));
  }
  return found;
}

Found Searcher::search(const Job& job, const Price& on_host) {
  return might_compute(job) ? Search(*this, job, on_host).run() : Found();
}

// A look at the operations alone saves trying every tiling in vain.
bool Searcher::might_compute(const Job& job) {
  const Terms& terms = market_.terms;
  const graph::Graph& graph = terms.graph();
  const auto resolved = [&](NodeId node) {
    return terms.resolve({node, axis_variables(graph[node].type.shape)});
  };
  const auto is_reduction = [&](NodeId node) {
    return resolved(node).node >= 0 && graph[resolved(node).node].as<graph::Reduce>() != nullptr;
  };
  const Element root = resolved(job.source);
  if (root.node != job.root || graph[job.root].as<graph::Map>() == nullptr ||
      std::ranges::any_of(graph[job.root].inputs, is_reduction))
    return true;
  return std::ranges::any_of(market_.repertoire.usages(), [&](const Usage& usage) {
    return usage.result_type == terms.type_of(root) && !guesser_.guesses(usage, root).empty();
  });
}

}  // namespace sessile::isa
