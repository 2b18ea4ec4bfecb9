#include "backend/isa/compiler/emit/emission.h"

#include <algorithm>

namespace sessile::isa {
namespace {

void substitute_within(Drafts& drafts, const Substitution& values) {
  for (Draft& draft : drafts) {
    for (std::optional<Expr>& value : draft.values) {
      if (value) value = substitute(*value, values);
    }
    draft.tags = substitute(draft.tags, values);
    draft.subject = substitute(draft.subject, values);
    draft.trips = substitute(draft.trips, values);
    substitute_within(draft.body, values);
  }
}

/// The loop, with the statements from `split` on a trip behind those before.
void add_skewed(const Draft& loop, size_t split, Drafts& drafts) {
  const int number = number_of(loop.subject);
  const auto add = [&](size_t begin, size_t end, const Expr& trip, Drafts& target) {
    Drafts part(loop.body.begin() + static_cast<int64_t>(begin),
                loop.body.begin() + static_cast<int64_t>(end));
    substitute_within(part, {{number, trip}});
    std::ranges::move(part, std::back_inserter(target));
  };
  Draft steady{.kind = Draft::Kind::loop,
               .subject = Expr::variable(number, loop.trips - 1),
               .trips = loop.trips - 1};
  add(0, split, 0, drafts);
  Drafts& body = steady.trips == 1 ? drafts : steady.body;
  add(0, split, steady.subject + 1, body);
  add(split, loop.body.size(), steady.subject, body);
  if (steady.trips != 1) drafts.push_back(std::move(steady));
  add(split, loop.body.size(), loop.trips - 1, drafts);
}

class Drafter {
 public:
  Drafter(const Selected& kernel, const Schedule& schedule,
          const std::function<int64_t(const Stored&)>& address_of)
      : kernel_(kernel),
        schedule_(schedule),
        positions_(schedule),
        waits_for_(kernel.tasks.size()),
        address_of_(address_of) {
    for (int task = 0; schedule.loads_lazily && task + 1 < std::ssize(kernel.tasks); ++task)
      delay(task);
    for (int loop = 0; loop < std::ssize(kernel.loops); ++loop)
      counters_[number_of(kernel.loops[loop].variable)] = counter(loop);
  }

  Drafts run() const {
    Drafts drafts;
    for (const int task : positions_.tasks_inside(-1)) add_nest(task, 0, drafts);
    return drafts;
  }

 private:
  Expr variable(int part) const {
    return Expr::variable(kFirstLoopVariable + part, schedule_.trips(kernel_, part));
  }

  Expr counter(int loop) const {
    return variable(2 * loop) * schedule_.blocks[loop] + variable(2 * loop + 1);
  }

  Expr trips(const Level& level) const {
    const int64_t most = schedule_.trips(kernel_, level.part);
    const int64_t count = kernel_.loops[level.loop()].count();
    if (level.part % 2 == 0 || count % most == 0) return most;
    return minimum(most, count - variable(level.part - 1) * most);
  }

  /// Moves a raised load back to its consumers, where it runs on the first trip of the loops that
  /// it was raised out of.
  void delay(int number) {
    const Task& task = kernel_.tasks[number];
    const std::vector<int> parts = schedule_.array_parts(kernel_, number);
    if (task.kind != Step::Kind::call || task.home != number || task.is_pinned || parts.empty() ||
        std::ranges::any_of(task.operands, [](int operand) { return operand >= 0; }))
      return;
    std::span<const Level> context = schedule_.around_consumers(task);
    const size_t shared = schedule_.nests[number].shared;
    const auto is_own = [&](const Level& level) {
      return std::ranges::count(parts, level.part) != 0;
    };
    while (context.size() > shared && !is_own(context.back()))
      context = context.first(context.size() - 1);
    if (std::ranges::count_if(context.subspan(shared), is_own) != std::ssize(parts)) return;
    positions_.nests[number] = {{context.begin(), context.end()}, context.size()};
    for (const Level& level : context.subspan(shared)) {
      if (!is_own(level)) waits_for_[number] = waits_for_[number] + variable(level.part);
    }
  }

  /// The task's loops from this depth on.
  void add_nest(int task, size_t depth, Drafts& drafts) const {
    const Nest& nest = positions_.nests[task];
    if (depth == nest.levels.size()) return add_call(task, drafts);
    const Level& level = nest.levels[depth];
    const std::optional<Skew>& skew = schedule_.skew;
    Draft loop{.kind = Draft::Kind::loop, .subject = variable(level.part), .trips = trips(level)};
    size_t split = 0;
    for (const int inner : positions_.tasks_inside(task)) {
      if (positions_.nests[inner].shared != depth + 1) continue;
      add_nest(inner, depth + 1, loop.body);
      if (skew && inner < skew->first_late) split = loop.body.size();
    }
    add_nest(task, depth + 1, loop.body);
    if (skew && skew->level == depth && task + 1 == std::ssize(kernel_.tasks))
      return add_skewed(loop, split, drafts);
    drafts.push_back(std::move(loop));
  }

  /// What takes the value of each variant at its corner.
  Expr across_corners(const Task& task, const std::function<int64_t(const Variant&)>& value) const {
    std::vector<Expr> values;
    for (const Variant& variant : task.variants) values.emplace_back(value(variant));
    for (size_t bit = kernel_.ragged.size(); bit-- > 0;) {
      const int loop = kernel_.ragged[bit];
      const Expr is_last = counter(loop) / (kernel_.loops[loop].count() - 1);
      const size_t half = size_t{1} << bit;
      for (size_t corner = 0; corner < half; ++corner)
        values[corner] = values[corner] + (values[corner + half] - values[corner]) * is_last;
    }
    return values[0];
  }

  /// The row and the lane at which a port starts, for the first piece.
  std::pair<Expr, Expr> start_of(const Task& task, size_t port) const {
    const int home = home_of(kernel_, task, port);
    const Nest& nest = schedule_.nests[home];
    Expr slot = 0;
    for (const Level& level : std::span(nest.levels).first(nest.shared))
      slot = slot * schedule_.trips(kernel_, level.part) + variable(level.part);
    slot = slot % std::max<int64_t>(schedule_.copies[home], 1);
    for (const int part : schedule_.array_parts(kernel_, home))
      slot = slot * schedule_.trips(kernel_, part) + variable(part);
    const auto& [first_row, pitch, across, lanes] = schedule_.storage[home];
    const Shift shift = port < task.shifts.size() ? task.shifts[port] : Shift();
    const Expr trip = shift.loop < 0 ? 0 : counter(shift.loop);
    const Expr descent =
        across_corners(task, [&](const Variant& each) { return each.descents[port]; });
    return {first_row + slot / across * pitch + trip * descent,
            slot % across * lanes + trip * shift.lanes};
  }

  /// Names the tile that a task gives on this trip, and knows nothing of where it lies. All states
  /// of an accumulator count as one value.
  Expr tag_of(int number) const {
    const std::vector<Task>& tasks = kernel_.tasks;
    const auto accumulates = [&](int task) { return tasks[task].kind == Step::Kind::accumulate; };
    if (tasks[number].kind == Step::Kind::scratch) return 0;
    if (tasks[number].kind == Step::Kind::carry) {
      while (!accumulates(number)) number = tasks[number].consumers[0];
    }
    while (!tasks[number].consumers.empty() && accumulates(tasks[number].consumers[0]))
      number = tasks[number].consumers[0];
    constexpr int64_t kPrime = 251;
    Expr sum = number;
    for (int64_t loop = 0, weight = 1; loop < std::ssize(kernel_.loops); ++loop) {
      weight = weight * 71 % kPrime;
      if ((tasks[number].depends >> loop & 1) != 0)
        sum = sum + counter(static_cast<int>(loop)) * weight;
    }
    return kAnyValue + 1 + sum % kPrime;
  }

  /// Sets the variable with which one of a port's starts is there.
  void point(const Task& task, const Formula& start, int variable, const Expr& target,
             Draft& draft) const {
    if (variable < 0) return;
    const auto start_at = [&](const Variant& variant, int64_t value) {
      Values values = variant.values;
      values[variable] = value;
      return start(values.data());
    };
    const Expr rest =
        target - across_corners(task, [&](const Variant& each) { return start_at(each, 0); });
    const int64_t slope = start_at(task.variants[0], 1) - start_at(task.variants[0], 0);
    draft.values[variable] = slope == 0 ? 0 : (slope < 0 ? -rest : rest) / std::abs(slope);
  }

  void add_call(int own, Drafts& drafts) const {
    const Task& task = kernel_.tasks[own];
    if (task.kind != Step::Kind::call) return;
    const Usage& usage = *task.usage;
    Draft draft{.instruction = usage.number};
    const size_t count = task.variants[0].values.size();
    const size_t registers = count - usage.instruction->attributes.size();
    for (size_t number = 0; number < count; ++number) {
      const bool is_needed =
          number >= registers || std::ranges::count(usage.registers, number) != 0;
      const auto value = [&](const Variant& variant) { return variant.values[number]; };
      draft.values.push_back(is_needed ? std::optional(across_corners(task, value)) : std::nullopt);
    }
    const Expr piece = Expr::variable(kPieceVariable,
                                      std::ranges::max(task.variants, {}, &Variant::pieces).pieces);
    for (size_t port = 0; port < task.accesses.size(); ++port) {
      const std::optional<Access>& access = task.accesses[port];
      draft.tags.push_back(access
                               ? Expr(kAnyValue)
                               : tag_of(port < task.operands.size() ? task.operands[port] : own));
      const std::vector<Formula>& starts = usage.instruction->port(port).starts;
      const auto [first, lane] =
          access ? std::pair(address_of_(access->stored) + substitute(access->offset, counters_),
                             Expr())
                 : start_of(task, port);
      point(task, starts[0], usage.address_of[port],
            first + piece * across_corners(
                                task, [&](const Variant& each) { return each.advances[port]; }),
            draft);
      if (usage.lane_of[port] < 0) continue;
      const auto first_lane = [&](const Variant& each) { return starts[1](each.values.data()); };
      point(task, starts[1], usage.lane_of[port],
            across_corners(task, first_lane) + lane +
                piece *
                    across_corners(task, [&](const Variant& each) { return each.sideways[port]; }),
            draft);
    }
    // The result's tag goes back among those of the other outputs.
    if (usage.later_outputs > 0)
      std::rotate(draft.tags.end() - 1 - usage.later_outputs, draft.tags.end() - 1,
                  draft.tags.end());
    const auto wrap = [&](Draft::Kind kind, const Expr& subject, const Expr& times) {
      draft = {.kind = kind, .subject = subject, .trips = times, .body = {std::move(draft)}};
    };
    if (piece != 0) wrap(Draft::Kind::loop, piece, across_corners(task, &Variant::pieces));
    for (const auto& [loops, is_first] : task.conditions) {
      Expr sum = 0;
      for (int loop = 0; loop < std::ssize(kernel_.loops); ++loop)
        sum = sum + counter(loop) * (loops >> loop & 1);
      wrap(is_first ? Draft::Kind::if_zero : Draft::Kind::if_not_zero, sum, 0);
    }
    if (waits_for_[own] != 0) wrap(Draft::Kind::if_zero, waits_for_[own], 0);
    drafts.push_back(std::move(draft));
  }

  const Selected& kernel_;
  const Schedule& schedule_;
  /// The same, with delayed loads where they run. By task, they wait for a sum to be zero.
  Schedule positions_;
  std::vector<Expr> waits_for_;
  const std::function<int64_t(const Stored&)>& address_of_;
  Substitution counters_;
};

}  // namespace

Drafts draft_kernel(const Selected& kernel, const Schedule& schedule,
                    const std::function<int64_t(const Stored&)>& address_of) {
  return Drafter(kernel, schedule, address_of).run();
}

}  // namespace sessile::isa
