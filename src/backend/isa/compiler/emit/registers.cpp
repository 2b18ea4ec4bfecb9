// Control registers are set where a call needs another value than they are known to hold.

#include <algorithm>

#include "backend/isa/compiler/emit/emission.h"
#include "base/error.h"

namespace sessile::isa {
namespace {

/// A value for some of the registers.
using State = std::vector<std::optional<Expr>>;

class Setter {
 public:
  Setter(const Description& description, const Repertoire& repertoire)
      : description_(description), repertoire_(repertoire), count_(description.register_count()) {}

  void insert(Drafts& drafts, State& state) const {
    Drafts result;
    for (Draft& draft : drafts) {
      if (draft.kind == Draft::Kind::call) {
        establish(draft.values, state, result);
        for (const Update& update : description_.instructions[draft.instruction].updates)
          state[update.target].reset();
      } else {
        establish(steady_needs(draft), state, result);
        insert_within(draft, state);
      }
      result.push_back(std::move(draft));
    }
    drafts = std::move(result);
  }

  /// For each register, the one value that all calls within need, if it does not change there.
  State steady_needs(const Draft& outer, bool takes_any = false) const {
    State needs(count_);
    std::vector<bool> varies(count_);
    Coordinates counters;
    const std::function<void(const Draft&)> visit = [&](const Draft& draft) {
      if (draft.kind == Draft::Kind::loop) counters.push_back(draft.subject);
      std::ranges::for_each(draft.body, visit);
      if (draft.kind == Draft::Kind::loop) counters.pop_back();
      if (draft.kind != Draft::Kind::call) return;
      for (const Update& update : description_.instructions[draft.instruction].updates)
        varies[update.target] = true;
      for (int target = 0; target < count_; ++target) {
        const std::optional<Expr>& value = draft.values[target];
        if (!value) continue;
        varies[target] = varies[target] || needs[target].value_or(*value) != *value ||
                         std::ranges::any_of(
                             counters, [&](const Expr& each) { return depends_on(*value, each); });
        needs[target] = value;
      }
    };
    visit(outer);
    for (int target = 0; target < count_; ++target) {
      if (varies[target] && !takes_any) needs[target].reset();
    }
    return needs;
  }

  void establish(const State& needs, State& state, Drafts& drafts) const {
    const auto first_unmet = [&] {
      int target = 0;
      while (target < count_ && (!needs[target] || needs[target] == state[target])) ++target;
      return target;
    };
    for (int round = 0, target = 0; (target = first_unmet()) < count_; ++round) {
      std::optional<Choice> best;
      for (const int setter : repertoire_.setters()) {
        std::optional<Choice> choice = choose(setter, needs, state);
        if (choice && choice->state[target] == needs[target] &&
            (!best || choice->rank < best->rank))
          best = std::move(choice);
      }
      if (!best || round > count_) {
        fail("no instructions set the register '{}' to {} while the others keep their values",
             description_.registers[target], to_string(*needs[target]));
      }
      state = std::move(best->state);
      drafts.push_back(std::move(best->call));
    }
  }

 private:
  struct Choice {
    Draft call;
    State state;
    /// How many needs it leaves unmet, and its cost.
    std::pair<int, int64_t> rank;
  };

  /// The call of a setter that meets what needs it can, and keeps its other registers as they are.
  std::optional<Choice> choose(int number, const State& needs, const State& state) const {
    const Instruction& setter = description_.instructions[number];
    Values sample = description_.initial_values(setter);
    Choice choice{{.instruction = number, .values = State(sample.size())}, state};
    State& arguments = choice.call.values;
    for (const bool is_needed : {true, false}) {
      for (const auto& [target, formula] : setter.updates) {
        if (needs[target].has_value() != is_needed) continue;
        const Expr wanted =
            needs[target].value_or(state[target].value_or(description_.initial_state[target]));
        const Variables variables = formula.variables();
        const auto own = static_cast<int>(variables._Find_first());
        choice.state[target].reset();
        if (variables.none()) choice.state[target] = formula(sample.data());
        if (variables.count() != 1 || own < count_) continue;
        if (!arguments[own]) arguments[own] = argument_for(formula, own, wanted, sample);
        if (!arguments[own]) continue;
        sample[own] = lowest(*arguments[own]);
        if (argument_for(formula, own, wanted, sample) == arguments[own])
          choice.state[target] = wanted;
      }
    }
    for (size_t position = count_; position < arguments.size(); ++position)
      arguments[position] = arguments[position].value_or(0);
    Variables registers;
    for (int target = 0; target < count_; ++target) {
      registers.set(target);
      choice.rank.first += needs[target] && needs[target] != choice.state[target] ? 1 : 0;
    }
    if (!Usage{&setter}.admits(sample, registers)) return std::nullopt;
    choice.rank.second = setter.cost(sample.data());
    return choice;
  }

  /// On the first trip of every loop.
  static int64_t lowest(const Expr& value) {
    return replace(value, [](const AtomNode&) { return std::optional(Expr(0)); }).offset();
  }

  static std::optional<Expr> argument_for(const Formula& formula, int variable, const Expr& wanted,
                                          Values values) {
    const std::optional<int64_t> first = solve(formula, variable, lowest(wanted), values);
    if (!first || wanted.constant()) return first;
    values[variable] = *first + 1;
    const int64_t slope = formula(values.data()) - lowest(wanted);
    const auto steps = slope == 0 ? std::nullopt : exact_quotient(wanted - lowest(wanted), slope);
    return steps ? std::optional(*first + *steps) : std::nullopt;
  }

  void insert_within(Draft& draft, State& state) const {
    const bool is_loop = draft.kind == Draft::Kind::loop;
    // A trip may count only on what the one before it leaves in place.
    for (bool is_settled = false; !is_settled;) {
      Drafts body = draft.body;
      State after = state;
      insert(body, after);
      is_settled = true;
      for (int target = 0; target < count_; ++target) {
        if (!state[target] || state[target] == after[target]) continue;
        state[target].reset();
        is_settled = !is_loop;
      }
      if (!is_settled) continue;
      draft.body = std::move(body);
      for (int target = 0; is_loop && target < count_; ++target) {
        if (after[target] && !depends_on(*after[target], draft.subject))
          state[target] = after[target];
      }
    }
  }

  const Description& description_;
  const Repertoire& repertoire_;
  int count_;
};

}  // namespace

Drafts set_registers(Drafts& drafts, const Description& description, const Repertoire& repertoire) {
  const Setter setter(description, repertoire);
  State initial = setter.steady_needs({.kind = Draft::Kind::if_zero, .body = drafts}, true);
  State state(description.initial_state.begin(), description.initial_state.end());
  for (int target = 0; target < description.register_count(); ++target) {
    const int64_t value = description.initial_state[target];
    // No call can rely on an initial value that cannot be set.
    if (initial[target])
      initial[target] = repertoire.cost_to_set(target, value) ? state[target] : std::nullopt;
  }
  Drafts prologue;
  State unknown(state.size());
  setter.establish(initial, unknown, prologue);
  setter.insert(drafts, state);
  return prologue;
}

}  // namespace sessile::isa
