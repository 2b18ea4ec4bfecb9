// Large tiles cost least, but smaller ones let an engine start before another has finished.

#include <algorithm>
#include <cmath>

#include "backend/isa/compiler/schedule/search.h"
#include "backend/isa/compiler/schedule/tilings.h"

namespace sessile::isa {
namespace {

constexpr int kMostTimedKernels = 12;
constexpr int64_t kSmallestHalf = 4;
constexpr double kNearEnough = 1.03;

std::set<NodeId> sources_of(const Scheduled& scheduled) {
  std::set<NodeId> nodes;
  for (const Stored& stored : scheduled.reads()) nodes.insert(stored.node);
  nodes.erase(-1);
  return nodes;
}

}  // namespace

void Searcher::quicken(Scheduled& scheduled, const Stopwatch& stopwatch) {
  const Scheduled given = scheduled;
  Job job = given.job;
  job.window.reset();
  for (const NodeId node : given.kernel.computed) job.window.set(job.root - node);
  Selector balancing(market_, guesser_, job, budget_);
  job.balances = false;
  Selector thrifty(market_, guesser_, job, budget_);
  std::set<std::tuple<Tiling, Restraint, bool>> proposed;
  std::set<std::vector<int64_t>> seen = {given.kernel.fingerprint()};
  // By the load of the busiest engine.
  std::multimap<double, Scheduled> waiting;
  const auto propose = [&](const std::optional<Tiling>& tiling, Restraint restraint,
                           bool balances) {
    restraint.first = 0;
    if (!tiling || !proposed.emplace(*tiling, restraint, balances).second) return;
    std::optional<Selected> kernel =
        select_kernel(balances ? balancing : thrifty, *tiling, restraint);
    if (!kernel || kernel->tasks.empty() || kernel->price.copies > given.kernel.price.copies)
      return;
    Scheduled other{std::move(*kernel), {}, given.job, *tiling, restraint};
    other.job.balances = balances;
    if (other.result() == given.result() && sources_of(other) == sources_of(given) &&
        seen.insert(other.kernel.fingerprint()).second)
      waiting.emplace(other.kernel.load().busiest(), other);
  };
  waiting.emplace(0, given);
  double least = INFINITY;
  try {
    for (int count = 0; count < kMostTimedKernels && !waiting.empty() &&
                        waiting.begin()->first * kNearEnough < least;
         ++count) {
      Scheduled next = std::move(waiting.extract(waiting.begin()).mapped());
      std::vector<int64_t> key = next.kernel.fingerprint();
      key.push_back(std::bit_cast<int64_t>(least));
      if (!quickest_.contains(key))
        quickest_[key] = overlap_engines(next.kernel, market_.repertoire, stopwatch, least);
      const std::optional<Schedule>& schedule = quickest_[key];
      if (!schedule) continue;
      next.schedule = *schedule;
      if (schedule->cost < least) scheduled = next;
      least = std::min(least, schedule->cost);
      if (least <= kNearEnough * next.kernel.load().busiest()) continue;
      const bool balances = next.job.balances;
      if (count == 0) propose(next.tiling, next.restraint, false);
      for (const Tiling& rival : next.rivals) propose(rival, next.restraint, balances);
      for (size_t digit = 0; digit < next.tiling.size(); ++digit)
        propose(halved(next.tiling, digit, kSmallestHalf), next.restraint, balances);
      Restraint restraint = next.restraint;
      restraint.may_widen = false;
      if (next.kernel.extent.may_widen) propose(next.tiling, restraint, balances);
    }
  } catch (const OutOfBudget&) {  // NOLINT(bugprone-empty-catch): the best so far stands.
  }
}

}  // namespace sessile::isa
