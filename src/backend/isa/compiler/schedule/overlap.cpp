#include "backend/isa/compiler/schedule/overlap.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

namespace sessile::isa {
namespace {

/// The schedules of one kernel that are simulated may have so many calls, or else be a few, up to
/// the second limit. A longer kernel goes by its estimate.
constexpr double kUsualTimedCalls = 240'000;
constexpr double kMostTimedCalls = 1'200'000;
constexpr double kFewestTimings = 6;
/// What it takes to prepare a schedule for the simulator, in calls.
constexpr double kCallsToPrepare = 3000;
constexpr size_t kMostCandidates = 96;
constexpr int64_t kMostCopies = 32;
/// Estimates err by about this much.
constexpr double kDoubt = 1.25;
constexpr double kNearEnough = 1.02;

class Overlapper {
 public:
  Overlapper(const Selected& kernel, const Repertoire& repertoire, const Stopwatch& stopwatch,
             double limit)
      : kernel_(kernel),
        repertoire_(repertoire),
        allocator_(kernel, repertoire.description()),
        stopwatch_(stopwatch),
        limit_(limit) {
    std::map<int, std::set<int>> users;
    for (int number = 0; number < std::ssize(kernel.tasks); ++number) {
      const Task& task = kernel.tasks[number];
      for (size_t port = 0; task.kind == Step::Kind::call && port < task.accesses.size(); ++port) {
        if (!task.accesses[port]) users[home_of(kernel, task, port)].insert(number);
      }
    }
    for (const auto& [home, tasks] : users) {
      const auto engine = [&](int task) { return kernel.tasks[task].engine(); };
      const auto [least, most] = std::ranges::minmax(tasks, {}, engine);
      if (engine(least) != engine(most)) handovers_.push_back({home, {tasks.begin(), tasks.end()}});
    }
  }

  std::optional<Schedule> run() && {
    make_schedule(kernel_, repertoire_, [&](const Schedule& schedule) { consider(schedule); });
    if (candidates_.empty()) return std::nullopt;
    const double least = candidates_.begin()->first;
    const double budget = std::clamp(kFewestTimings * calls_of(candidates_.begin()->second),
                                     kUsualTimedCalls, kMostTimedCalls);
    calls_left_ = budget * 2 / 3;
    for (auto& [estimate, schedule] : candidates_) {
      if (best_ &&
          (estimate > kDoubt * std::max(least, best_->cost / kDoubt) || is_near_its_bound()))
        break;
      if (best_ && load_of(schedule).busiest() * kNearEnough >= best_->cost) continue;
      deepen(schedule);
      schedule.cost = estimate;
      if (!time(schedule)) return best_ ? best_ : schedule;
    }
    calls_left_ += budget / 3;
    if (best_->cost > kNearEnough * load_of(*best_).busiest()) try_other_orders();
    return best_;
  }

 private:
  /// A storage that several engines use.
  struct Handover {
    int home = 0;
    std::vector<int> users;
  };
  /// How long each engine waits for the others over one storage, if it has a single copy.
  struct Stall {
    Load waits;
    double turns = 1;
  };
  struct Outlook {
    Load load;
    std::vector<Stall> stalls;
  };

  double trips_of(const Schedule& schedule, std::span<const Level> levels) const {
    double product = 1;
    for (const Level& level : levels) product *= schedule.mean_trips(kernel_, level.part);
    return product;
  }

  /// The tiles of an array are handed over one by one, during the first and the last pass over it.
  Stall stall_of(const Schedule& schedule, const Handover& handover) const {
    const Nest& nest = schedule.nests[handover.home];
    Stall stall{{}, trips_of(schedule, std::span(nest.levels).first(nest.shared))};
    double tiles = 1;
    for (const int part : schedule.array_parts(kernel_, handover.home))
      tiles *= schedule.mean_trips(kernel_, part);
    Load busy;
    Load one_pass;
    for (const int user : handover.users) {
      const double cost = schedule.cost_of(kernel_, user);
      const double passes = trips_of(schedule, schedule.nests[user].levels) / (stall.turns * tiles);
      busy.engines[kernel_.tasks[user].engine()] += cost;
      one_pass.engines[kernel_.tasks[user].engine()] += cost / std::max(passes, 1.0);
    }
    for (size_t engine = 0; engine < repertoire_.description().engines.size(); ++engine) {
      const double others = busy.total() - busy.engines[engine];
      if (busy.engines[engine] > 0)
        stall.waits.engines[engine] =
            std::max(others / tiles, others - 2 * one_pass.engines[engine]);
    }
    return stall;
  }

  Load load_of(const Schedule& schedule) const {
    Load load;
    for (int task = 0; task < std::ssize(kernel_.tasks); ++task)
      load.engines[kernel_.tasks[task].engine()] += schedule.cost_of(kernel_, task);
    return load;
  }

  /// With a second copy, an engine waits only on the first turn and the last.
  double estimate(const Outlook& outlook, const std::vector<int64_t>& copies) const {
    Load load = outlook.load;
    for (size_t number = 0; number < handovers_.size(); ++number) {
      const auto& [waits, turns] = outlook.stalls[number];
      const double share = copies[handovers_[number].home] > 1 ? 1 / turns : 1;
      for (size_t engine = 0; engine < load.engines.size(); ++engine)
        load.engines[engine] += waits.engines[engine] * share;
    }
    // Of equal estimates, the one with less work has more slack.
    return std::min(load.busiest(), outlook.load.total()) + outlook.load.total() / 100;
  }

  bool try_copies(Schedule& schedule, int home, int64_t copies) const {
    const int64_t before = std::exchange(schedule.copies[home], copies);
    const std::vector<Storage> storage = schedule.storage;
    if (allocator_.allocate(schedule)) return true;
    schedule.copies[home] = before;
    schedule.storage = storage;
    return false;
  }

  void consider(const Schedule& plain) {
    double limit = candidates_.empty() ? INFINITY : kDoubt * candidates_.begin()->first;
    if (candidates_.size() == kMostCandidates) limit = std::min(limit, candidates_.rbegin()->first);
    Outlook outlook{load_of(plain)};
    if (outlook.load.busiest() >= std::min(limit, limit_ / kNearEnough)) return;
    for (const Handover& handover : handovers_) outlook.stalls.push_back(stall_of(plain, handover));
    std::vector<int64_t> hoped(kernel_.tasks.size(), 2);
    if (estimate(outlook, hoped) >= limit) return;
    std::multimap<double, size_t, std::greater<>> by_gain;
    for (size_t number = 0; number < handovers_.size(); ++number) {
      hoped[handovers_[number].home] = 1;
      by_gain.emplace(estimate(outlook, hoped), number);
      hoped[handovers_[number].home] = 2;
    }
    Schedule schedule = plain;
    schedule.loads_lazily = true;
    for (const auto& [gain, number] : by_gain) {
      const int home = handovers_[number].home;
      if (plain.nests[home].shared > 0 && try_copies(schedule, home, 2)) continue;
      hoped[home] = 1;
      if (estimate(outlook, hoped) >= limit) return;
      try_copies(schedule, home, 1);
    }
    const double cycles = estimate(outlook, hoped);
    for (auto [other, end] = candidates_.equal_range(cycles); other != end; ++other) {
      if (other->second.nests == schedule.nests && other->second.blocks == schedule.blocks) return;
    }
    candidates_.emplace(cycles, std::move(schedule));
    if (candidates_.size() > kMostCandidates) candidates_.erase(std::prev(candidates_.end()));
  }

  /// The room that is left lets an engine run further ahead, which evens out bursts.
  void deepen(Schedule& schedule) const {
    for (int64_t copies = 2; copies < kMostCopies; copies *= 2) {
      for (const Handover& handover : handovers_) {
        const Nest& nest = schedule.nests[handover.home];
        if (schedule.copies[handover.home] == copies &&
            trips_of(schedule, std::span(nest.levels).first(nest.shared)) >
                static_cast<double>(copies) &&
            !try_copies(schedule, handover.home, 2 * copies))
          try_copies(schedule, handover.home, copies * 3 / 2);
      }
    }
  }

  double calls_of(const Schedule& schedule) const {
    double calls = kCallsToPrepare;
    for (size_t task = 0; task < kernel_.tasks.size(); ++task) {
      if (kernel_.tasks[task].kind != Step::Kind::call) continue;
      calls += trips_of(schedule, schedule.nests[task].levels) *
               static_cast<double>(kernel_.tasks[task].variants[0].pieces) /
               (kernel_.tasks[task].conditions.empty() ? 1 : 2);
    }
    return calls;
  }

  /// False if no time is left for it.
  bool time(Schedule schedule) {
    if ((calls_left_ -= calls_of(schedule)) < 0) return false;
    schedule.cost = stopwatch_(kernel_, schedule);
    if (!best_ || schedule.cost < best_->cost) best_ = std::move(schedule);
    return true;
  }

  bool is_near_its_bound() const { return best_->cost <= kNearEnough * kernel_.load().busiest(); }

  /// The task directly within that loop of the root whose nest holds this one, or else the root.
  int outermost(const Schedule& schedule, int task, size_t level) const {
    const Nest& nest = schedule.nests[task];
    return nest.shared == level + 1         ? task
           : nest.levels.size() > level + 1 ? nest.levels[level + 1].owner
                                            : static_cast<int>(kernel_.tasks.size()) - 1;
  }

  /// What the early tasks leave for the late ones must outlast the next trip.
  bool make_room(Schedule& schedule, const std::vector<int>& early) const {
    const auto [level, first_late] = *schedule.skew;
    for (int64_t& copies : schedule.copies) copies = std::min<int64_t>(copies, 2);
    for (const int number : early) {
      const Task& task = kernel_.tasks[number];
      if (std::ranges::any_of(task.consumers, [&](int consumer) {
            return std::ranges::count(early, outermost(schedule, consumer, level)) == 0;
          }))
        schedule.copies[task.home] = 2;
    }
    return allocator_.allocate(schedule);
  }

  /// An engine with work at both ends of a trip, as one that loads and stores, should start the
  /// next trip before it ends this one.
  void try_other_orders() {
    Schedule plain = *best_;
    plain.loads_lazily = false;
    time(plain);
    plain = *best_;
    const int root = static_cast<int>(kernel_.tasks.size()) - 1;
    for (size_t level = plain.nests[root].levels.size(); level-- > 0;) {
      const int part = plain.nests[root].levels[level].part;
      if (part % 2 == 1 && kernel_.loops[part / 2].count() % plain.trips(kernel_, part) != 0)
        continue;
      std::vector<int> early;
      for (const int task : plain.tasks_inside(root)) {
        if (plain.nests[task].shared != level + 1) continue;
        early.push_back(task);
        Schedule skewed = plain;
        skewed.skew = {level, task + 1};
        if (!make_room(skewed, early)) continue;
        deepen(skewed);
        if (!time(std::move(skewed))) return;
      }
    }
  }

  const Selected& kernel_;
  const Repertoire& repertoire_;
  Allocator allocator_;
  const Stopwatch& stopwatch_;
  double limit_;
  std::vector<Handover> handovers_;
  /// By their estimates.
  std::multimap<double, Schedule> candidates_;
  double calls_left_ = 0;
  std::optional<Schedule> best_;
};

}  // namespace

std::optional<Schedule> overlap_engines(const Selected& kernel, const Repertoire& repertoire,
                                        const Stopwatch& stopwatch, double limit) {
  return Overlapper(kernel, repertoire, stopwatch, limit).run();
}

}  // namespace sessile::isa
