// An online softmax. Where a kernel takes the softmax of long rows only to contract them, it can
// work through the rows block by block, rescaling its sums whenever a block raises the maximum.
// The row is then never whole in memory, and blocks that count for nothing can be skipped.

#include <algorithm>
#include <limits>
#include <utility>

#include "base/error.h"
#include "plan/analysis/access.h"
#include "plan/analysis/attention.h"
#include "plan/analysis/contraction.h"
#include "plan/analysis/guards.h"
#include "plan/cost/alternatives.h"
#include "plan/ir/arithmetic.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

constexpr ElementType kType = ElementType::float32;
constexpr double kInfinity = std::numeric_limits<double>::infinity();
/// While so many whole rows of scores stay in cache, a task has enough to repay reading the keys.
constexpr int64_t kAmpleRows = 64;
constexpr int64_t kFewestRows = 24;

using enum Attention::Role;

Scalar number(double value) { return make_number(kType, value); }
Scalar truth(bool value) { return make_literal({ElementType::boolean, value ? 1U : 0U}); }

Scalar magnitude(const Scalar& value) { return apply(Operation::absolute, {cast(value, kType)}); }

/// An infinity or a NaN counts even with a weight of zero.
Scalar is_special(const Scalar& largest) {
  return apply(Operation::bitwise_not, {apply(Operation::less, {largest, number(kInfinity)})});
}

/// A score without the guard outside which it is minus infinity, as a causal mask makes it.
std::pair<Scalar, Guard> without_guard(const Scalar& score) {
  const auto is_literal = [](const Scalar& node, double value) {
    return node->kind == ScalarKind::literal && node->literal.as_double() == value;
  };
  if (!is(score, Operation::select) || !is_literal(score->operands[2], -kInfinity))
    return {score, {}};
  const Scalar& test = score->operands[0];
  if (test->kind != ScalarKind::choice || !is_literal(test->operands[1], 0)) return {score, {}};
  return {is_literal(test->operands[0], 1) ? score->operands[1] : score, test->indices};
}

class Streamer {
 public:
  Streamer(Plan& plan, Kernel& kernel, size_t first, Attention attention, const Hardware& hardware)
      : plan_(plan),
        kernel_(kernel),
        first_(first),
        attention_(std::move(attention)),
        length_(element_count(extents_of(stage(kScores).variables))),
        shortest_(
            std::clamp<int64_t>(hardware.local_bytes / kAmpleRows / size_of(kType), 8, 1024)) {}

  /// The sizes for which it pays.
  Condition condition() const {
    for (int role = kScores; role < kContraction; ++role) {
      const Stage& of = stage(role);
      if (of.stores.size() != 1 || of.stores[0].value->type != kType || of.variables.size() > 1)
        return {0};
    }
    const auto contraction = as_contraction(stage(kContraction));
    if (!contraction || !contraction->rows.empty() ||
        stage(kContraction).reduction->variables.size() != 1)
      return {0};
    std::vector<Expr> rows = kernel_.shared;
    std::erase_if(rows,
                  [&](const Expr& variable) { return depends_on(attention_.values, variable); });
    return both(split_at(length_, hides_keys() ? shortest_ / 4 : shortest_)[0],
                split_at(element_count(extents_of(rows)), std::min(kFewestRows, shortest_ / 4))[0]);
  }

  void rewrite_kernel() {
    const int64_t longest = std::max<int64_t>(shortest_ / (hides_keys() ? 8 : 4), 2);
    int64_t size = longest;
    for (int64_t exact = longest; exact >= longest / 2 && length_ % size != 0; exact -= 16) {
      if (length_ % exact == 0) size = exact;
    }
    Stream& stream = kernel_.stream;
    stream.block = fresh_variable(ceiling_divide(length_, size));
    key_ = fresh_variable(size);
    position_ = stream.block * size + key_;
    const std::vector<Expr>& outputs = stage(kContraction).variables;
    const BufferId maximum = local({});
    const BufferId sum = local({});
    const BufferId totals = local(extents_of(outputs));

    std::vector<Stage> stages(kernel_.stages.begin(),
                              kernel_.stages.begin() + static_cast<int64_t>(first_));
    stages.push_back(made(kMaximum, {}, {{maximum, {}, number(-kInfinity)}, {sum, {}, number(0)}}));
    stages.push_back(made(kContraction, outputs, {{totals, outputs, number(0)}}));
    std::vector<Stage> block;
    add_block(block, maximum, sum, totals);
    stages.insert(stages.end(), before_blocks_.begin(), before_blocks_.end());
    stream.begin = stages.size();
    for (const auto& [position, flag] : gates_) stream.gates[stream.begin + position] = flag;
    stages.insert(stages.end(), block.begin(), block.end());
    stream.end = stages.size();
    stages.push_back(finish(maximum, sum, totals));
    stages.insert(stages.end(), kernel_.stages.begin() + static_cast<int64_t>(first_) + kRoles,
                  kernel_.stages.end());
    kernel_.stages = std::move(stages);
    kernel_.reason += fmt::format("; the softmax runs online, in blocks of {}", size);
  }

  /// These must run before the kernel.
  std::vector<Kernel>& checks() { return checks_; }

 private:
  /// A mask that differs by query and key, but not by head, is likely to be causal. Its skipped
  /// blocks repay streaming sooner.
  bool hides_keys() const {
    const Scalar& score = stage(kScores).stores[0].value;
    if (!without_guard(score).second.empty()) return true;
    return rises_with_reduced(score) &&
           std::ranges::any_of(masks_of(score), [&](const Scalar& mask) {
             const std::vector<Expr> varying = variables_in(mask, kernel_.shared);
             return !variables_in(mask, stage(kScores).variables).empty() &&
                    variables_in(attention_.values, varying).size() < varying.size();
           });
  }

  const Stage& stage(int role) const { return attention_.stages[role]; }
  BufferId buffer(int role) const { return stage(role).stores[0].buffer; }
  static Scalar load(BufferId buffer, Coordinates at = {}) {
    return make_load(kType, buffer, std::move(at));
  }

  BufferId local(Shape shape, ElementType type = kType) {
    return plan_.add(
        {type, std::move(shape), Storage::local, plan_.buffers[buffer(kScores)].name, {}});
  }

  Stage made(int role, std::vector<Expr> variables, std::vector<Store> stores,
             std::optional<Reduction> reduction = {}) const {
    return {std::move(variables), std::move(reduction), false,
            std::move(stores),    stage(role).origins,  stage(role).schedule};
  }

  /// The scalar at this block's keys, and `outside` past the last of them.
  Scalar in_block(const Scalar& scalar, const Expr& variable, Scalar outside) const {
    return make_choice({length_ - 1 - position_},
                       substitute(scalar, {{number_of(variable), position_}}), std::move(outside));
  }

  /// No less than the magnitude of each element in this block of an operand, and NaN if one is.
  /// `key` and `others` are the operand's variables within the kernel.
  Scalar largest_in_block(const Scalar& operand, const Expr& key, std::vector<Expr> others) {
    const std::set<BufferId> read = reads_of(Stage{.stores = {{-1, {}, operand}}});
    for (const Stage& each : kernel_.stages) {
      for (const Store& store : each.stores) {
        if (read.contains(store.buffer)) return number(kInfinity);
      }
    }
    Coordinates place = variables_in(operand, kernel_.shared);
    place.push_back(kernel_.stream.block);
    const BufferId largest = local(extents_of(place));
    plan_.buffers[largest].storage = Storage::workspace;
    const Scalar term = in_block(magnitude(operand), key, number(0));
    others.push_back(key_);
    const std::vector<Scalar> loads = loads_of({term});
    const Expr position = loads.empty() ? 0 : position_of(loads[0], plan_);
    std::ranges::stable_sort(others, std::greater(), [&](const Expr& variable) {
      return std::abs(typical_stride(position, variable));
    });
    Stage check = made(kScores, without_constants(place), {{largest, place, make_reduced(kType)}},
                       Reduction{Operation::maximum, std::move(others), term});
    check.schedule = {};
    checks_.push_back({{},
                       {std::move(check)},
                       "finds the blocks that attention may not skip",
                       {},
                       kernel_.condition});
    return load(largest, place);
  }

  void add_gated(std::vector<Stage>& stages, Stage stage, Scalar goes_on) {
    const BufferId flag = local({}, ElementType::boolean);
    stage.stores.push_back({flag, {}, std::move(goes_on)});
    gates_[stages.size()] = flag;
    stages.push_back(std::move(stage));
  }

  /// A block needs no scores if its keys are all masked, or if the most that a score can be leaves
  /// it no weight. A mask may so be any number that is low enough.
  void add_mask_gates(std::vector<Stage>& stages, const Contraction& product, BufferId maximum) {
    const Stage& whole = stage(kScores);
    const Expr& key = whole.variables[0];
    const auto [score, guard] = without_guard(whole.stores[0].value);
    const bool has_mask = whole.reduction->term->type == kType && rises_with_reduced(score) &&
                          !masks_of(score).empty();
    if (!has_mask && guard.empty()) return;
    const Scalar largest_key = largest_in_block(product.right, key, whole.reduction->variables);
    Guard at_best;
    for (const Expr& condition : guard) {
      if (const auto worst =
              least_over(-substitute(condition, {{number_of(key), position_}}), {key_}))
        at_best.push_back(-*worst);
    }
    if (!at_best.empty()) {
      const Scalar special =
          apply(Operation::bitwise_or, {special_values_, is_special(largest_key)});
      add_gated(stages, made(kScores, {}, {}), make_choice(at_best, truth(true), special));
    }
    if (!has_mask) return;
    const Scalar reduced = make_reduced(kType);
    // Doubled, to cover the rounding of both sums.
    const BufferId reach = local({});
    before_blocks_.push_back(
        made(kScores, {}, {{reach, {}, apply(Operation::multiply, {reduced, number(2)})}},
             Reduction{Operation::add, whole.reduction->variables, magnitude(product.left)}));
    const Scalar ceiling =
        with_reduced(score, apply(Operation::multiply, {load(reach), largest_key}));
    const Scalar vanishes =
        apply(Operation::bitwise_or,
              {apply(Operation::equal, {reduced, number(-kInfinity)}),
               apply(Operation::less,
                     {apply(Operation::subtract, {reduced, load(maximum)}), number(kUnderflow)})});
    add_gated(
        stages,
        made(kScores, {}, {},
             Reduction{Operation::maximum, {key_}, in_block(ceiling, key, number(-kInfinity))}),
        apply(Operation::bitwise_or, {special_values_, apply(Operation::bitwise_not, {vanishes})}));
  }

  void add_scores(std::vector<Stage>& stages, BufferId scores, BufferId maximum) {
    const Stage& whole = stage(kScores);
    const Expr& key = whole.variables[0];
    const auto product = as_contraction(whole);
    if (product) add_mask_gates(stages, *product, maximum);
    Stage block = made(kScores, {key_},
                       {{scores, {key_}, in_block(whole.stores[0].value, key, number(-kInfinity))}},
                       whole.reduction);
    if (product) {
      block.reduction->term = apply(
          Operation::multiply,
          {product->left, in_block(product->right, key, make_literal({product->right->type, 0}))});
    } else if (whole.reduction) {
      block.reduction->term =
          in_block(whole.reduction->term, key, make_literal({whole.reduction->term->type, 0}));
    }
    stages.push_back(std::move(block));
  }

  void add_block(std::vector<Stage>& stages, BufferId maximum, BufferId sum, BufferId totals) {
    const BufferId scores = local({extent_of(key_)});
    const BufferId exponentials = local({extent_of(key_)});
    const BufferId base = local({});
    const BufferId rescale = local({});
    const Stage& whole = stage(kContraction);
    special_values_ = is_special(
        largest_in_block(attention_.values, whole.reduction->variables[0], whole.variables));
    add_scores(stages, scores, maximum);

    const Scalar reduced = make_reduced(kType);
    const Scalar before = load(maximum);
    const Scalar highest = apply(Operation::maximum, {before, reduced});
    const Scalar safe = safe_base(highest);
    const Scalar vanishes =
        apply(Operation::less, {apply(Operation::subtract, {reduced, safe}), number(kUnderflow)});
    add_gated(
        stages,
        made(kMaximum, {},
             {{maximum, {}, highest},
              {base, {}, safe},
              {rescale, {}, exponential_of_difference(before, safe)}},
             Reduction{Operation::maximum, {key_}, load(scores, {key_})}),
        apply(Operation::bitwise_or, {special_values_, apply(Operation::bitwise_not, {vanishes})}));

    const Scalar exponential = exponential_of_difference(load(scores, {key_}), load(base));
    stages.push_back(made(kExponentials, {key_}, {{exponentials, {key_}, exponential}}));
    const auto running = [&](BufferId id, const Coordinates& at) {
      return Store{id, at, apply(Operation::multiply_add, {load(id, at), load(rescale), reduced})};
    };
    stages.push_back(made(kSum, {}, {running(sum, {})},
                          Reduction{Operation::add, {key_}, load(exponentials, {key_})}));
    const Scalar term =
        apply(Operation::multiply,
              {load(exponentials, {key_}),
               in_block(attention_.values, whole.reduction->variables[0], number(0))});
    stages.push_back(made(kContraction, whole.variables, {running(totals, whole.variables)},
                          Reduction{Operation::add, {key_}, term}));
  }

  Stage finish(BufferId maximum, BufferId sum, BufferId totals) const {
    const Stage& whole = stage(kContraction);
    const Scalar value =
        attention_.stated_totals(load(maximum), load(sum), load(totals, whole.variables));
    Stage last = made(kContraction, whole.variables, whole.stores);
    rewrite(last, {},
            [&](const Scalar& node) { return node->kind == ScalarKind::reduced ? value : node; });
    return last;
  }

  Plan& plan_;
  Kernel& kernel_;
  size_t first_;
  Attention attention_;
  Expr length_;
  int64_t shortest_;
  Expr key_;       ///< Within a block.
  Expr position_;  ///< Of that key in the row.
  Scalar special_values_;
  std::vector<Kernel> checks_;
  std::vector<Stage> before_blocks_;
  std::map<size_t, BufferId> gates_;  ///< By position within a block.
};

}  // namespace

void stream_softmaxes(Plan& plan, const Hardware& hardware) {
  for (Step& step : std::exchange(plan.steps, {})) {
    auto* kernel = std::get_if<Kernel>(&step);
    for (size_t first = 0; kernel != nullptr && first + kRoles <= kernel->stages.size(); ++first) {
      auto attention = as_attention(std::span(kernel->stages).subspan(first), plan);
      if (!attention) continue;
      Streamer streamer(plan, *kernel, first, *std::move(attention), hardware);
      const Condition pays = streamer.condition();
      if (pays.holds == 0) continue;
      if (pays.holds != 1) {
        Kernel whole = *kernel;
        whole.condition = both(kernel->condition, {1 - pays.holds, "not (" + pays.words + ")"});
        plan.steps.emplace_back(std::move(whole));
        kernel->condition = both(kernel->condition, pays);
      }
      streamer.rewrite_kernel();
      for (Kernel& check : streamer.checks()) plan.steps.emplace_back(std::move(check));
      break;
    }
    plan.steps.push_back(std::move(step));
  }
}

}  // namespace sessile::plan
