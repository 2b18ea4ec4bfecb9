#include "backend/isa/compiler/schedule/schedule.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "runtime/interruption.h"

namespace sessile::isa {
namespace {

constexpr double kSlack = 1 + 1e-9;

bool depends(const Task& task, const Level& level) {
  return (task.depends >> level.loop() & 1) != 0;
}

/// Loops of the root that the same reads of memory depend on, such as a product's rows.
using Group = std::vector<int>;

class Scheduler {
 public:
  Scheduler(const Selected& kernel, const Repertoire& repertoire,
            const std::function<void(const Schedule&)>& on_fit)
      : kernel_(kernel),
        on_fit_(on_fit),
        tasks_(kernel.tasks),
        allocator_(kernel, repertoire.description()),
        outside_(tasks_.size()) {
    for (const TileLoop& loop : kernel.loops) current_.blocks.push_back(loop.count());
    current_.nests.resize(tasks_.size());
    current_.copies.resize(tasks_.size());
    find_clashes(repertoire);
  }

  std::optional<Schedule> run() && {
    std::vector<Group> groups = root_groups();
    const Group first = groups.empty() ? Group() : groups.back();
    const Group second = groups.size() < 2 ? Group() : groups.end()[-2];
    groups.resize(groups.size() - std::min<size_t>(groups.size(), 2));
    for (const Group& group : groups) others_.insert(others_.end(), group.begin(), group.end());
    for (const Values& first_blocks : blockings(first)) {
      for (const Values& second_blocks : blockings(second)) {
        runtime::poll_for_interruption();
        for (size_t loop = 0; loop < first.size(); ++loop)
          current_.blocks[first[loop]] = first_blocks[loop];
        for (size_t loop = 0; loop < second.size(); ++loop)
          current_.blocks[second[loop]] = second_blocks[loop];
        improve(first, second);
        if (!second.empty()) improve(second, first);
        if (!on_fit_ && best_ && best_->cost <= kernel_.price.cost * kSlack + least_switching_)
          return best_;
      }
    }
    return std::move(best_);
  }

 private:
  /// Two tasks that need one register at different values.
  struct Clash {
    int other = 0;
    double cost = 0;
  };

  void find_clashes(const Repertoire& repertoire) {
    clashes_.resize(tasks_.size());
    for (size_t task = 0; task < tasks_.size(); ++task) {
      for (int other = 0; tasks_[task].usage != nullptr && other < std::ssize(tasks_); ++other) {
        if (tasks_[other].usage == nullptr) continue;
        for (const int target : tasks_[task].usage->registers) {
          const int64_t value = tasks_[task].variants[0].values[target];
          if (std::ranges::count(tasks_[other].usage->registers, target) == 0 ||
              value == tasks_[other].variants[0].values[target])
            continue;
          const auto cost = static_cast<double>(repertoire.cost_to_set(target, value).value_or(0));
          clashes_[task].push_back({other, cost});
        }
      }
      double most = 0;
      for (const Clash& clash : clashes_[task]) most = std::max(most, clash.cost);
      least_switching_ += most;
    }
  }

  bool changes_register(int loop) const {
    const auto bit = std::ranges::find(kernel_.ragged, loop) - kernel_.ragged.begin();
    return bit < std::ssize(kernel_.ragged) &&
           std::ranges::any_of(
               tasks_,
               [&](const Task& task) {
                 return task.usage != nullptr &&
                        std::ranges::any_of(task.usage->registers, [&](int target) {
                          return task.variants[0].values[target] !=
                                 task.variants[size_t{1} << bit].values[target];
                        });
               });
  }

  /// The group that all reads depend on comes first, and the largest last.
  std::vector<Group> root_groups() const {
    std::map<std::vector<bool>, Group> by_readers;
    // A register is set less often, and so holds up the engines less, in an outer loop.
    std::vector<int> loops = tasks_.back().loops;
    std::ranges::stable_partition(loops, [&](int loop) { return changes_register(loop); });
    for (const int loop : loops) {
      std::vector<bool> readers;
      for (const Task& task : tasks_) {
        if (task.kind == Step::Kind::call) readers.push_back((task.depends >> loop & 1) == 0);
      }
      by_readers[readers].push_back(loop);
    }
    std::vector<std::pair<double, Group>> sized;
    for (const auto& [skips, group] : by_readers) {
      double trips = std::ranges::count(skips, true) == 0 ? 0 : 1;
      for (const int loop : group) trips *= static_cast<double>(kernel_.loops[loop].count());
      sized.emplace_back(trips, group);
    }
    std::ranges::sort(sized);
    std::vector<Group> groups;
    for (const auto& [trips, group] : sized) groups.push_back(group);
    if (!sized.empty() && sized[0].first == 0) groups.resize(std::max<size_t>(groups.size(), 3));
    return groups;
  }

  /// From the whole group down to single tiles. A block takes the innermost loops first.
  std::vector<Values> blockings(const Group& group) const {
    int64_t total = 1;
    for (const int loop : group) total *= kernel_.loops[loop].count();
    std::vector<Values> all;
    // A long kernel takes longer to place, and has little room for blocks.
    const size_t short_kernel = on_fit_ ? 16 : 48;
    const auto next = [&](int64_t target) {
      return std::min(target - 1,
                      tasks_.size() <= short_kernel ? target * 6 / 7 + 1 : (target + 1) / 2);
    };
    for (int64_t target = total; target > 0; target = next(target)) {
      Values blocks(group.size());
      int64_t room = target;
      for (size_t position = group.size(); position-- > 0;) {
        const int64_t count = kernel_.loops[group[position]].count();
        const int64_t number = (count + room - 1) / room;
        blocks[position] = (count + number - 1) / number;
        room = std::max<int64_t>(room / count, 1);
      }
      if (all.empty() || all.back() != blocks) all.push_back(std::move(blocks));
    }
    return all;
  }

  void add_level(Nest& nest, int owner, int part) const {
    if (current_.trips(kernel_, part) > 1) nest.levels.push_back({owner, part});
  }

  /// The loops that it could run inside of.
  std::span<const Level> context_of(int number) const {
    const Task& task = tasks_[number];
    const Nest& first = current_.nests[task.consumers[0]];
    if (task.home != number && !task.is_pinned) return std::span(first.levels).first(first.shared);
    return current_.around_consumers(task);
  }

  bool is_movable(int task) const { return tasks_[task].home == task && !tasks_[task].is_pinned; }

  void nest(int number) {
    const Task& task = tasks_[number];
    std::span<const Level> context = context_of(number);
    if (is_movable(number)) {
      context = context.first(std::ranges::find(context, outside_[number], &Level::part) -
                              context.begin());
      while (is_eager_ && !context.empty() && !depends(task, context.back()))
        context = context.first(context.size() - 1);
    }
    Nest& own = current_.nests[number];
    own.levels.assign(context.begin(), context.end());
    own.shared = context.size();
    for (const int loop : task.loops) add_level(own, number, 2 * loop + 1);
    const std::vector<Level>& outer = current_.nests[task.consumers[0]].levels;
    for (const Level& level : std::span(outer).subspan(own.shared)) {
      if (depends(task, level)) own.levels.push_back({number, level.part});
    }
  }

  double evaluate() {
    for (int task = static_cast<int>(tasks_.size()) - 1; task-- > 0;) nest(task);
    Load load;
    for (size_t number = 0; number < tasks_.size(); ++number) {
      const std::vector<Level>& levels = current_.nests[number].levels;
      double switching = 0;
      for (Clash clash : clashes_[number]) {
        const auto end = std::ranges::mismatch(levels, current_.nests[clash.other].levels).in1;
        for (auto level = levels.begin(); level != end; ++level)
          clash.cost *= current_.mean_trips(kernel_, level->part);
        switching = std::max(switching, clash.cost);
      }
      load.engines[tasks_[number].engine()] +=
          current_.cost_of(kernel_, static_cast<int>(number)) + switching;
    }
    return current_.cost = load.price();
  }

  bool holds_accumulation(int home) const {
    return std::ranges::any_of(tasks_, [&](const Task& task) {
      return task.home == home && task.kind == Step::Kind::accumulate && !task.loops.empty();
    });
  }

  /// Makes the move that saves most and still fits.
  bool raise_one() {
    const double before = evaluate();
    std::vector<std::pair<int, int>> moves;
    for (int task = 0; task + 1 < std::ssize(tasks_); ++task) {
      if (!is_movable(task)) continue;
      const Nest& own = current_.nests[task];
      const bool gathers = holds_accumulation(task);
      // Of equal savings, the innermost takes the least room. But the further out an accumulation
      // goes, the more its operands can save in later moves.
      for (size_t position = 0; position < own.shared; ++position) {
        const Level& level = own.levels[gathers ? position : own.shared - 1 - position];
        if (gathers && keeps_to_blocks_ && level.part % 2 == 0) continue;
        if (gathers || !depends(tasks_[task], level) || !clashes_[task].empty())
          moves.emplace_back(task, level.part);
      }
    }
    std::vector<std::pair<double, size_t>> gains;
    for (size_t move = 0; move < moves.size(); ++move) {
      const int previous = std::exchange(outside_[moves[move].first], moves[move].second);
      if (evaluate() * kSlack < before) gains.emplace_back(static_cast<float>(current_.cost), move);
      outside_[moves[move].first] = previous;
    }
    std::ranges::sort(gains);
    for (const auto& [cost, move] : gains) {
      const int previous = std::exchange(outside_[moves[move].first], moves[move].second);
      if (keep_if_it_fits()) return true;
      outside_[moves[move].first] = previous;
    }
    return false;
  }

  bool keep_if_it_fits() {
    evaluate();
    if (!allocator_.allocate(current_)) return false;
    if (!best_ || current_.cost * kSlack < best_->cost) best_ = current_;
    if (on_fit_) on_fit_(current_);
    return true;
  }

  /// Gives a block's sums their room first, before an operand that would save more takes it all.
  void gather_sums(const Nest& root) {
    const auto first = std::ranges::find_if(root.levels, [&](const Level& level) {
      return level.part % 2 == 1 && std::ranges::count(others_, level.loop()) == 0;
    });
    for (int task = 0; first != root.levels.end() && task + 1 < std::ssize(tasks_); ++task) {
      if (is_movable(task) && holds_accumulation(task)) outside_[task] = first->part;
    }
    if (!keep_if_it_fits()) std::ranges::fill(outside_, -1);
  }

  void improve(const Group& outer, const Group& inner) {
    const int root = static_cast<int>(tasks_.size()) - 1;
    Nest& nest = current_.nests[root] = {};
    for (const int loop : others_) add_level(nest, root, 2 * loop + 1);
    for (const int part : {0, 1}) {
      for (const Group* group : {&outer, &inner}) {
        for (const int loop : *group) add_level(nest, root, 2 * loop + part);
      }
    }
    for (const bool keeps_to_blocks : {false, true}) {
      keeps_to_blocks_ = keeps_to_blocks;
      std::ranges::fill(outside_, -1);
      is_eager_ = true;
      if (keeps_to_blocks) gather_sums(nest);
      if (!keep_if_it_fits()) {
        is_eager_ = false;
        if (!keep_if_it_fits()) return;
      }
      while (raise_one()) {
      }
      if (!on_fit_) return;
    }
  }

  const Selected& kernel_;
  const std::function<void(const Schedule&)>& on_fit_;
  const std::vector<Task>& tasks_;
  Allocator allocator_;
  std::vector<std::vector<Clash>> clashes_;
  double least_switching_ = 0;
  /// The loops of the root that are not cut into blocks.
  std::vector<int> others_;
  /// For each task, the part of a loop that it is raised out of, or -1.
  std::vector<int> outside_;
  /// Whether tasks leave, unasked, the innermost loops that they do not depend on.
  bool is_eager_ = true;
  /// Whether sums stay within a block, so that it is stored while the next one is computed.
  bool keeps_to_blocks_ = false;
  Schedule current_;
  std::optional<Schedule> best_;
};

}  // namespace

int64_t Schedule::trips(const Selected& kernel, int part) const {
  const int64_t block = blocks[part / 2];
  return part % 2 == 0 ? (kernel.loops[part / 2].count() + block - 1) / block : block;
}

double Schedule::mean_trips(const Selected& kernel, int part) const {
  const auto count = static_cast<double>(trips(kernel, part / 2 * 2));
  return part % 2 == 0 ? count : static_cast<double>(kernel.loops[part / 2].count()) / count;
}

double Schedule::cost_of(const Selected& kernel, int task) const {
  double total = kernel.tasks[task].cost;
  for (const Level& level : nests[task].levels)
    total *= depends(kernel.tasks[task], level) ? 1 : mean_trips(kernel, level.part);
  return total;
}

std::span<const Level> Schedule::around_consumers(const Task& task) const {
  std::span<const Level> context = nests[task.consumers[0]].levels;
  for (const int consumer : task.consumers)
    context =
        context.first(std::ranges::mismatch(context, nests[consumer].levels).in1 - context.begin());
  return context;
}

std::vector<int> Schedule::array_parts(const Selected& kernel, int task) const {
  std::vector<int> parts;
  for (const Level& level : std::span(nests[task].levels).subspan(nests[task].shared)) {
    if (depends(kernel.tasks[task], level)) parts.push_back(level.part);
  }
  return parts;
}

std::vector<int> Schedule::tasks_inside(int owner) const {
  std::vector<int> inside;
  for (int task = 0; task < std::ssize(nests); ++task) {
    const auto& [levels, shared] = nests[task];
    if ((shared == 0 ? -1 : levels[shared - 1].owner) == owner) inside.push_back(task);
  }
  std::ranges::stable_sort(inside, {}, [&](int task) { return nests[task].shared; });
  return inside;
}

std::optional<Schedule> make_schedule(const Selected& kernel, const Repertoire& repertoire,
                                      const std::function<void(const Schedule&)>& on_fit) {
  return Scheduler(kernel, repertoire, on_fit).run();
}

}  // namespace sessile::isa
