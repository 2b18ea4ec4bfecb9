#include "backend/isa/compiler/schedule/kernel.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

namespace sessile::isa {
namespace {

constexpr size_t kMostLoops = 24;
constexpr size_t kMostRaggedLoops = 8;
constexpr size_t kMostTasks = 400;

using Variants = std::map<const Step*, std::vector<std::optional<Variant>>>;

/// Notes how each step of the guide is called at a corner. False if one is needed in two ways, or
/// if a short tile would take more rows than a whole one.
bool record(const Step& guide, const Step& step, size_t corner, size_t corners,
            Variants& variants) {
  if (step.place.rows > guide.place.rows) return false;
  std::vector<std::optional<Variant>>& all = variants[&guide];
  all.resize(corners);
  if (all[corner]) return all[corner] == step.variant;
  all[corner] = step.variant;
  for (size_t position = 0; position < guide.operands.size(); ++position) {
    if (guide.operands[position] != nullptr &&
        !record(*guide.operands[position], *step.operands[position], corner, corners, variants))
      return false;
  }
  return true;
}

/// Lists steps as tasks. One that its consumer overwrites is listed once for each consumer.
class Lister {
 public:
  Lister(const Selector& selector, const Step& root, const std::vector<int>& root_loops,
         const std::vector<int>& ragged, const Variants& variants, Selected& result)
      : variants_(variants), result_(result), tasks_(result.tasks) {
    for (const int loop : root.reach) {
      numbers_[loop] = static_cast<int>(result.loops.size());
      result.loops.push_back(selector.loop(loop));
    }
    for (const int loop : ragged) result.ragged.push_back(numbers_.at(loop));
    list(root);
    for (const int loop : root_loops) {
      if (numbers_.contains(loop)) tasks_.back().loops.push_back(numbers_.at(loop));
    }
  }

  bool finish() {
    if (tasks_.size() > kMostTasks || !tie()) return false;
    spread_dependences();
    spread_conditions();
    for (Task& task : tasks_) task.cost = cost_of(task);
    return true;
  }

 private:
  LoopSet set_of(const auto& loops) const {
    LoopSet set = 0;
    for (const int loop : loops) set |= LoopSet{1} << loop;
    return set;
  }

  int list(const Step& step) {
    if (tasks_.size() > kMostTasks) return 0;
    Task task{step.kind, step.usage, step.place, step.accesses};
    for (const std::optional<Variant>& variant : variants_.at(&step))
      task.variants.push_back(*variant);
    for (Shift shift : step.shifts) {
      if (shift.loop >= 0) shift.loop = numbers_.at(shift.loop);
      task.shifts.push_back(shift);
    }
    for (const int loop : step.loops) task.loops.push_back(numbers_.at(loop));
    for (const int loop : step.depends) task.depends |= LoopSet{1} << numbers_.at(loop);
    // A tile of constants changes with a loop too, if only in its size.
    for (size_t bit = 0; bit < result_.ragged.size(); ++bit) {
      for (size_t corner = 0; corner < task.variants.size(); ++corner) {
        if (task.variants[corner] != task.variants[corner ^ (size_t{1} << bit)])
          task.depends |= LoopSet{1} << result_.ragged[bit];
      }
    }
    // The deepest operand goes first, while the buffers are still empty.
    std::vector<size_t> order(step.operands.size());
    std::iota(order.begin(), order.end(), 0);
    std::erase_if(order, [&](size_t position) { return step.operands[position] == nullptr; });
    if (step.kind == Step::Kind::call) {
      std::ranges::stable_sort(order, std::greater(),
                               [&](size_t position) { return step.operands[position]->depth; });
    }
    task.operands.assign(step.operands.size(), -1);
    for (const size_t position : order) {
      const Step* operand = step.operands[position];
      const bool is_shared =
          !step.is_tied(position) && operand->kind != Step::Kind::scratch && !reads_carry(*operand);
      if (is_shared && !shared_.contains(operand)) shared_[operand] = list(*operand);
      task.operands[position] = is_shared ? shared_[operand] : list(*operand);
    }
    task.home = static_cast<int>(tasks_.size());
    for (const int operand : task.operands) {
      if (operand >= 0) tasks_[operand].consumers.push_back(task.home);
    }
    steps_.push_back(&step);
    return tasks_.emplace_back(std::move(task)).home;
  }

  /// Whether it reads the accumulator of a loop around it.
  bool reads_carry(const Step& step) {
    if (step.kind != Step::Kind::call) return step.kind == Step::Kind::carry;
    if (!reads_carry_.contains(&step)) {
      const bool reads = std::ranges::any_of(
          step.operands, [&](const Step* each) { return each != nullptr && reads_carry(*each); });
      reads_carry_[&step] = reads;
    }
    return reads_carry_[&step];
  }

  int accumulator_of(int task) const {
    while (tasks_[task].kind != Step::Kind::accumulate) task = tasks_[task].consumers[0];
    return task;
  }

  bool tie() {
    for (int number = static_cast<int>(tasks_.size()); number-- > 0;) {
      Task& task = tasks_[number];
      task.is_pinned = task.is_pinned ||
                       (task.kind == Step::Kind::scratch && task.home == number) ||
                       reads_carry(*steps_[number]);
      if (task.kind == Step::Kind::carry) {
        const int home = tasks_[accumulator_of(number)].home;
        if (task.home != number && task.home != home) return false;
        task.home = home;
      }
      for (size_t position = 0; position < task.operands.size(); ++position) {
        if (task.operands[position] < 0 || !steps_[number]->is_tied(position)) continue;
        Task& operand = tasks_[task.operands[position]];
        operand.home = task.home;
        operand.is_pinned = task.kind == Step::Kind::accumulate && position != Step::kInitial;
      }
    }
    return true;
  }

  void spread_dependences() {
    for (bool has_changed = true; std::exchange(has_changed, false);) {
      const auto widen = [&](Task& task, LoopSet loops) {
        has_changed = has_changed || (loops & ~task.depends) != 0;
        task.depends |= loops;
      };
      for (int number = 0; number < std::ssize(tasks_); ++number) {
        Task& task = tasks_[number];
        const LoopSet own = task.kind == Step::Kind::accumulate ? set_of(task.loops) : 0;
        for (const int position : task.operands) {
          if (position < 0) continue;
          Task& operand = tasks_[position];
          widen(task, operand.depends & ~own);
          if (operand.is_pinned || operand.home != position)
            widen(operand, task.depends | (operand.is_pinned ? own : 0));
        }
      }
    }
  }

  void spread_conditions() {
    for (int number = static_cast<int>(tasks_.size()) - 1; number-- > 0;) {
      Task& task = tasks_[number];
      const auto conditions_from = [&](int position) {
        const Task& consumer = tasks_[position];
        std::vector<Task::Condition> conditions = consumer.conditions;
        if (consumer.kind == Step::Kind::accumulate && consumer.operands[Step::kFirst] >= 0 &&
            !consumer.loops.empty())
          conditions.push_back({set_of(consumer.loops), consumer.operands[Step::kFirst] == number});
        return conditions;
      };
      task.conditions = conditions_from(task.consumers[0]);
      std::erase_if(task.conditions, [&](const Task::Condition& condition) {
        return (condition.loops & ~task.depends) != 0 ||
               std::ranges::any_of(task.consumers, [&](int consumer) {
                 return std::ranges::count(conditions_from(consumer), condition) == 0;
               });
      });
    }
  }

  double cost_of(const Task& task) const {
    double total = 0;
    for (size_t corner = 0; corner < task.variants.size(); ++corner) {
      // How many of the trips of these loops are at the corner.
      const auto trips = [&](LoopSet loops, bool only_first) {
        double product = 1;
        for (int loop = 0; loop < std::ssize(result_.loops); ++loop) {
          if ((loops >> loop & 1) == 0) continue;
          const auto bit = std::ranges::find(result_.ragged, loop) - result_.ragged.begin();
          const bool is_ragged = bit < std::ssize(result_.ragged);
          const int64_t whole = result_.loops[loop].count() - (is_ragged ? 1 : 0);
          const bool is_last = is_ragged && (corner >> bit & 1) != 0;
          product *= only_first ? (is_last ? 0 : 1) : static_cast<double>(is_last ? 1 : whole);
        }
        return product;
      };
      double count = trips(task.depends, false);
      for (const auto& [loops, is_first] : task.conditions) {
        const double share = trips(loops, true) / trips(loops, false);
        count *= is_first ? share : 1 - share;
      }
      for (size_t bit = 0; bit < result_.ragged.size(); ++bit) {
        if ((corner >> bit & 1) != 0 && (task.depends >> result_.ragged[bit] & 1) == 0) count = 0;
      }
      total += count * task.variants[corner].cost;
    }
    return total;
  }

  const Variants& variants_;
  Selected& result_;
  std::vector<Task>& tasks_;
  std::vector<const Step*> steps_;
  std::map<int, int> numbers_;
  std::map<const Step*, int> shared_;
  std::map<const Step*, bool> reads_carry_;
};

/// Gives a loop that must be padded, or -1 if the steps work at every corner.
int vary(Selector& selector, const Tiling& tiling, const Restraint& restraint, const Step& root,
         const std::vector<int>& ragged, Variants& variants) {
  if (ragged.size() > kMostRaggedLoops) return ragged.back();
  std::vector<size_t> corners(size_t{1} << ragged.size());
  std::iota(corners.begin(), corners.end(), 0);
  std::ranges::stable_sort(corners, {}, [](size_t corner) { return std::popcount(corner); });
  for (const size_t bits : corners) {
    Corner corner;
    for (size_t bit = 0; bit < ragged.size(); ++bit) {
      if ((bits >> bit & 1) != 0) corner.insert(ragged[bit]);
    }
    const Step* step = corner.empty() ? &root : selector.store(tiling, restraint, &root, corner);
    if (step == nullptr || !record(root, *step, bits, corners.size(), variants))
      return *corner.rbegin();
  }
  return -1;
}

}  // namespace

Load Selected::load() const {
  Load load;
  for (const Task& task : tasks) load.engines[task.engine()] += task.cost;
  return load;
}

std::vector<int64_t> Selected::fingerprint() const {
  std::vector<int64_t> all;
  const auto add = [&](const auto& list) {
    all.push_back(std::ssize(list));
    all.insert(all.end(), list.begin(), list.end());
  };
  for (const TileLoop& loop : loops) all.push_back(loop.count());
  add(ragged);
  for (const Task& task : tasks) {
    add(Values{static_cast<int>(task.kind), std::bit_cast<int64_t>(task.usage), task.place.buffer,
               task.place.rows, task.home, task.depends, std::bit_cast<int64_t>(task.cost)});
    add(task.operands);
    add(task.loops);
    for (const Run& run : task.place.runs) add(Values{run.count, run.stride});
    for (const Shift& shift : task.shifts) add(Values{shift.loop, shift.lanes});
    for (Variant variant : task.usage != nullptr ? task.variants : std::vector<Variant>()) {
      for (const int setting : task.usage->settings) variant.values[setting] = 0;
      all.push_back(variant.pieces);
      for (const Values* list :
           {&variant.values, &variant.advances, &variant.sideways, &variant.descents})
        add(*list);
    }
  }
  return all;
}

std::optional<Selected> select_kernel(Selector& selector, const Tiling& tiling,
                                      const Restraint& restraint) {
  const std::vector<int> root_loops = selector.loops_of(tiling);
  for (const int loop : root_loops) selector.pad(loop, false);
  while (const Step* root = selector.store(tiling, restraint)) {
    Selected result{.extent = {0, 1, false}};
    std::vector<int> ragged;
    for (const int loop : root->reach) {
      if (selector.loop(loop).is_ragged()) ragged.push_back(loop);
    }
    result.price = selector.price_of(*root, &result.needs);
    if (root->reach.size() > kMostLoops) return result;
    Variants variants;
    if (const int loop = vary(selector, tiling, restraint, *root, ragged, variants); loop >= 0) {
      selector.pad(loop, true);
      continue;
    }
    std::set<NodeId> computed;
    for (const auto& [step, all] : variants) {
      if (step->computes >= 0 && !selector.terms().is_constant(step->computes))
        computed.insert(step->computes);
      for (const Shift& shift : step->shifts) result.extent.may_widen |= shift.loop >= 0;
      if (step->chunk_loop < 0) continue;
      result.extent.largest_chunk =
          std::max(result.extent.largest_chunk, selector.loop(step->chunk_loop).tile);
    }
    result.computed.assign(computed.begin(), computed.end());
    if (!Lister(selector, *root, root_loops, ragged, variants, result).finish()) {
      result.tasks.clear();
      return result;
    }
    result.price.cost = result.load().price();
    return result;
  }
  return std::nullopt;
}

}  // namespace sessile::isa
