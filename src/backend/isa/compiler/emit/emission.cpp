#include "backend/isa/compiler/emit/emission.h"

#include <algorithm>

#include "base/error.h"

namespace sessile::isa {
namespace {

using Kind = Formula::Kind;

class Drafter {
 public:
  Drafter(const Selected& kernel, const Schedule& schedule,
          const std::function<int64_t(const Stored&)>& address_of)
      : kernel_(kernel), schedule_(schedule), address_of_(address_of) {
    for (int loop = 0; loop < std::ssize(kernel.loops); ++loop)
      counters_[number_of(kernel.loops[loop].variable)] = counter(loop);
  }

  Drafts run() const {
    Drafts drafts;
    for (const int task : schedule_.tasks_inside(-1)) add_nest(task, 0, drafts);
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

  /// The task's loops from this depth on.
  void add_nest(int task, size_t depth, Drafts& drafts) const {
    const Nest& nest = schedule_.nests[task];
    if (depth == nest.levels.size()) return add_call(kernel_.tasks[task], drafts);
    const Level& level = nest.levels[depth];
    Draft loop{.kind = Draft::Kind::loop, .subject = variable(level.part), .trips = trips(level)};
    for (const int inner : schedule_.tasks_inside(task)) {
      if (schedule_.nests[inner].shared == depth + 1) add_nest(inner, depth + 1, loop.body);
    }
    add_nest(task, depth + 1, loop.body);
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

  Expr first_row(int home) const {
    Expr slot = 0;
    for (const int part : schedule_.array_parts(kernel_, home))
      slot = slot * schedule_.trips(kernel_, part) + variable(part);
    return schedule_.storage[home].first_row + slot * schedule_.storage[home].pitch;
  }

  /// Names the tile that a task gives on this trip, and knows nothing of where it lies. All states
  /// of an accumulator count as one value.
  Expr tag_of(int number) const {
    const std::vector<Task>& tasks = kernel_.tasks;
    const auto accumulates = [&](int task) { return tasks[task].kind == Step::Kind::accumulate; };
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

  void add_call(const Task& task, Drafts& drafts) const {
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
      const int home = access ? 0 : home_of(kernel_, task, port);
      const int maker = port < task.operands.size()
                            ? task.operands[port]
                            : static_cast<int>(&task - kernel_.tasks.data());
      draft.tags.push_back(access ? Expr(kAnyValue) : tag_of(maker));
      const int address = usage.address_of[port];
      if (address < 0) continue;
      const auto start_at = [&](const Variant& variant, int64_t value) {
        Values values = variant.values;
        values[address] = value;
        return usage.instruction->port(port).starts[0](values.data());
      };
      const Expr start =
          (access ? address_of_(access->stored) + substitute(access->offset, counters_)
                  : first_row(home)) +
          piece * across_corners(task, [&](const Variant& each) { return each.advances[port]; }) -
          across_corners(task, [&](const Variant& each) { return start_at(each, 0); });
      const int64_t slope = start_at(task.variants[0], 1) - start_at(task.variants[0], 0);
      draft.values[address] = slope == 0 ? 0 : (slope < 0 ? -start : start) / std::abs(slope);
    }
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
    drafts.push_back(std::move(draft));
  }

  const Selected& kernel_;
  const Schedule& schedule_;
  const std::function<int64_t(const Stored&)>& address_of_;
  Substitution counters_;
};

class Finisher {
 public:
  explicit Finisher(const Description& description) : description_(description) {}

  Block finish(const Drafts& drafts) {
    Block block;
    const Draft* previous = nullptr;
    for (const Draft& draft : drafts) {
      const bool is_else = previous != nullptr && previous->kind == Draft::Kind::if_zero &&
                           draft.kind == Draft::Kind::if_not_zero &&
                           previous->subject == draft.subject;
      if (is_else) {
        std::get<Branch>(block.back().kind).else_block = finish(draft.body);
      } else {
        block.push_back(finish(draft));
      }
      previous = &draft;
    }
    return block;
  }

 private:
  Statement finish(const Draft& draft) {
    if (draft.kind == Draft::Kind::call) {
      Call call{draft.instruction};
      for (const Expr& tag : draft.tags) call.tags.push_back(formula(tag));
      for (const auto& value : std::span(draft.values).subspan(description_.register_count()))
        call.attributes.push_back(formula(*value));
      return {call};
    }
    if (draft.kind != Draft::Kind::loop) {
      const Kind test = draft.kind == Draft::Kind::if_zero ? Kind::equal : Kind::not_equal;
      return {Branch{{test, formula(draft.subject), 0}, finish(draft.body)}};
    }
    Loop loop{0, formula(draft.trips)};
    enclosing_.push_back(number_of(draft.subject));
    loop.body = finish(draft.body);
    enclosing_.pop_back();
    return {std::move(loop)};
  }

  Formula formula(const AtomNode& atom) const {
    if (atom.kind == AtomKind::variable) {
      const auto found = std::ranges::find(enclosing_, atom.number);
      ensure(found != enclosing_.end(), "a call depends on a loop that is not around it");
      return Formula::variable(static_cast<int>(found - enclosing_.begin()));
    }
    if (atom.kind == AtomKind::minimum || atom.kind == AtomKind::maximum) {
      return {atom.kind == AtomKind::minimum ? Kind::minimum : Kind::maximum, formula(atom.left),
              formula(atom.right)};
    }
    // C must get no negative dividend.
    const int64_t divisor = atom.right.offset();
    const int64_t lift =
        (std::max<int64_t>(-atom.left.interval().lower, 0) + divisor - 1) / divisor;
    const Formula dividend = formula(atom.left + lift * divisor);
    if (atom.kind == AtomKind::modulo) return {Kind::modulo, dividend, divisor};
    const Formula quotient(Kind::divide, dividend, divisor);
    return lift == 0 ? quotient : Formula(Kind::subtract, quotient, lift);
  }

  Formula formula(const Expr& expression) const {
    std::optional<Formula> sum;
    if (expression.offset() != 0) sum = expression.offset();
    for (const Term& term : expression.terms()) {
      const int64_t factor = sum ? std::abs(term.coefficient) : term.coefficient;
      std::optional<Formula> product;
      if (factor != 1) product = factor;
      for (const Atom& atom : term.factors)
        product = product ? Formula(Kind::multiply, *product, formula(*atom)) : formula(*atom);
      sum = sum ? Formula(term.coefficient < 0 ? Kind::subtract : Kind::add, *sum, *product)
                : product;
    }
    return sum.value_or(0);
  }

  const Description& description_;
  std::vector<int> enclosing_;
};

}  // namespace

Drafts draft_kernel(const Selected& kernel, const Schedule& schedule,
                    const std::function<int64_t(const Stored&)>& address_of) {
  return Drafter(kernel, schedule, address_of).run();
}

Program make_program(Drafts drafts, const Repertoire& repertoire) {
  const Description& description = repertoire.description();
  const Drafts prologue = set_registers(drafts, description, repertoire);
  Finisher finisher(description);
  return {finisher.finish(drafts), finisher.finish(prologue)};
}

}  // namespace sessile::isa
