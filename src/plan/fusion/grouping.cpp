// Stages that work on the same rows run together, a few rows at a time, so that what one hands to
// the next stays in cache. Softmax, normalisations and chains of products all come from this.

#include <algorithm>

#include "base/error.h"
#include "plan/analysis/access.h"
#include "plan/analysis/attention.h"
#include "plan/analysis/contraction.h"
#include "plan/analysis/dependences.h"
#include "plan/cost/alternatives.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

constexpr size_t kMostStagesInKernel = 12;
/// What fusing must save of the shorter kernel, since equal kernels apart are compiled once.
constexpr double kLeastGain = 0.02;
/// What fusing must save, over all likely sizes, to be kept beside the kernels that it replaces.
constexpr double kLeastOccasionalGain = 0.04;
/// Below this many elements, one worker finishes before others could start.
constexpr int64_t kSerialElements = 1 << 13;

bool contains(const std::vector<Expr>& variables, const Expr& variable) {
  return std::ranges::find(variables, variable) != variables.end();
}

/// A product whose right operand is reused by its rows.
std::optional<Contraction> as_tiled_product(const Stage& stage) {
  auto contraction = as_contraction(stage);
  return contraction && !contraction->rows.empty() ? contraction : std::nullopt;
}

bool has_guards(const Stage& stage) {
  bool found = false;
  plan::visit({stage.reduction->term},
              [&](const Scalar& node) { found = found || node->kind == ScalarKind::choice; });
  return found;
}

struct Verdict {
  bool is_profitable = false;
  std::string reason;
  /// Whether the other answer would work too.
  bool is_open = true;
  /// Whether it wins at some sizes, although not on the whole.
  bool wins_somewhere = false;
};

std::string in_words(int64_t bytes) {
  if (bytes < (10 << 10)) return fmt::format("{} bytes", bytes);
  return bytes < (10 << 20) ? fmt::format("{} KiB", bytes >> 10)
                            : fmt::format("{} MiB", bytes >> 20);
}

struct Written {
  const Stage* stage;
  const Store* store;
};

std::optional<Written> find_store(const std::vector<Stage>& stages, BufferId buffer) {
  for (const Stage& stage : stages) {
    const auto store = std::ranges::find(stage.stores, buffer, &Store::buffer);
    if (store != stage.stores.end()) return Written{&stage, &*store};
  }
  return std::nullopt;
}

/// The buffers that look like the scores of a softmax: a maximum and one other stage read them.
std::set<BufferId> find_scores(const Plan& plan) {
  const std::vector<int> readers = count_readers(plan);
  std::set<BufferId> scores;
  for (const Stage* stage : stages_of(plan)) {
    if (!stage->reduction || stage->is_sequential ||
        stage->reduction->operation != Operation::maximum)
      continue;
    const Scalar& term = without_widening(stage->reduction->term);
    if (term->kind == ScalarKind::load && readers[term->buffer] == 2) scores.insert(term->buffer);
  }
  return scores;
}

/// While kernels grow, their stages still list the shared variables among their own.
class Grouper {
 public:
  Grouper(const Plan& plan, const Options& options, const CostModel& model)
      : plan_(plan), options_(options), model_(model), writers_(count_writers(plan)) {
    if (!options.group_contractions && options.fuse_contractions) scores_ = find_scores(plan);
  }

  void explain(Kernel& kernel) const {
    const auto refusal = refusals_.find(kernel.stages[0].stores[0].buffer);
    if (refusal == refusals_.end() || refusal->second.empty()) return;
    kernel.reason +=
        (kernel.reason.empty() ? "" : "; ") + ("not fused with its producer: " + refusal->second);
  }

  /// Joins the two if that wins over all likely sizes.
  bool join(Kernel& producer, const Kernel& consumer) {
    const Stage& stage = consumer.stages[0];
    std::optional<Kernel> joined = joined_with(producer, consumer);
    if (!joined) return false;
    Verdict verdict = judge(*joined, producer, consumer);
    if (verdict.is_open &&
        stage.schedule.decide("fused", verdict.is_profitable) != verdict.is_profitable)
      verdict = {!verdict.is_profitable, "a tuning record says so"};
    if (!verdict.is_profitable) {
      refusals_[name_of(consumer)] = verdict.reason;
      if (verdict.wins_somewhere && !stage.schedule.is_given("fused"))
        occasional_.insert(name_of(consumer));
      return false;
    }
    producer = *std::move(joined);
    producer.reason = "fused: " + verdict.reason;
    return true;
  }

  bool has_occasional_gains() const { return !occasional_.empty(); }

  /// Joins two that `join` left apart, if that wins at some sizes, and remembers its parts.
  bool join_for_some_sizes(Kernel& producer, const Kernel& consumer) {
    // Pieces of one tensor have the same name.
    if (!occasional_.contains(name_of(consumer)) || writers_[name_of(producer)] != 1) return false;
    std::optional<Kernel> joined = joined_with(producer, consumer);
    if (!joined) return false;
    const Verdict verdict = judge(*joined, producer, consumer);
    if (!verdict.is_profitable && !verdict.wins_somewhere) return false;
    std::vector<Kernel>& parts = parts_[name_of(producer)];
    if (parts.empty()) parts = {producer};
    parts.push_back(consumer);
    producer = *std::move(joined);
    producer.reason = "fused: the intermediates stay in cache";
    return true;
  }

  std::vector<Kernel> parts_of(const Kernel& kernel) const {
    const auto found = parts_.find(name_of(kernel));
    return found == parts_.end() ? std::vector<Kernel>() : found->second;
  }

 private:
  static BufferId name_of(const Kernel& kernel) { return kernel.stages[0].stores[0].buffer; }

  std::optional<Kernel> joined_with(Kernel joined, const Kernel& consumer) const {
    if (joined.is_sealed || consumer.is_sealed) return std::nullopt;
    for (const Stage& stage : consumer.stages) {
      if (!may_follow(joined, stage)) return std::nullopt;
      if (joined.stages.size() == 1) joined.shared = shareable(joined.stages[0]);
      const auto wanted = wanted_values(joined, stage);
      if (!wanted) return std::nullopt;
      joined.stages.push_back(stage);
      share(joined, *wanted);
    }
    return joined;
  }

  bool may_follow(const Kernel& producer, const Stage& consumer) const {
    return !starts_attention(consumer) && producer.stages.size() < kMostStagesInKernel &&
           !would_overfill(producer, consumer) && !is_preparation(producer, plan_) &&
           !consumer.is_sequential && !producer.stages[0].is_sequential &&
           reads_rows_only(producer, consumer) && !is_small_beside(producer, consumer) &&
           updates_of(producer).empty() && std::ranges::none_of(consumer.stores, &Store::is_update);
  }

  bool starts_attention(const Stage& stage) const {
    return scores_.contains(stage.stores[0].buffer) && factors_of(stage);
  }

  /// Whether the stages are attention, or its start. The back end cuts up what turns out not to be.
  bool may_be_attention(const Kernel& kernel) const {
    const size_t count = kernel.stages.size();
    return starts_attention(kernel.stages[0]) && count <= Attention::kRoles &&
           factors_of(kernel.stages.back()).has_value() == (count == Attention::kRoles);
  }

  /// Whether it contracts a softmax of open length, and has nothing to follow that yet.
  static bool has_open_attention(const Kernel& kernel) {
    if (kernel.stages.size() < Attention::kRoles) return false;
    const auto stages = std::span(kernel.stages).last(Attention::kRoles);
    const std::optional<Reduction>& largest = stages[Attention::kMaximum].reduction;
    return factors_of(stages.front()) && factors_of(stages.back()) && largest &&
           largest->operation == Operation::maximum &&
           !element_count(extents_of(largest->variables)).constant();
  }

  /// The variables that a stage can give up and still fill its vectors and registers.
  std::vector<Expr> shareable(const Stage& stage) const {
    std::vector<Expr> variables = stage.variables;
    if (reduces_along_memory(stage, plan_) && !as_tiled_product(stage)) return variables;
    if (const auto contraction = as_contraction(stage)) {
      std::erase_if(variables,
                    [&](const Expr& variable) { return contains(contraction->columns, variable); });
    } else {
      // A window reuses its loads along the second variable.
      const size_t kept = stage.reduction && has_guards(stage) ? 2 : 1;
      variables.resize(variables.size() - std::min(kept, variables.size()));
    }
    return variables;
  }

  bool reads_rows_only(const Kernel& producer, const Stage& consumer) const {
    const auto is_written = [&](BufferId buffer) {
      return find_store(producer.stages, buffer).has_value();
    };
    if (std::ranges::any_of(tables_of(consumer), is_written)) return false;
    const auto contraction = as_contraction(consumer);
    return !contraction ||
           std::ranges::none_of(loads_of({contraction->right}),
                                [&](const Scalar& load) { return is_written(load->buffer); });
  }

  /// A small input that the consumer broadcasts, such as a mask, would only narrow what is shared.
  static bool is_small_beside(const Kernel& producer, const Stage& consumer) {
    const int64_t outputs = typical_count(consumer.variables);
    return outputs > kSerialElements &&
           std::ranges::all_of(producer.stages, [&](const Stage& stage) {
             return !stage.reduction && 2 * typical_count(stage.variables) <= outputs;
           });
  }

  /// For each shared variable on which all the consumer's loads agree, the value that it had where
  /// the loaded element was written.
  std::optional<Substitution> wanted_values(const Kernel& kernel, const Stage& consumer) const {
    std::optional<Substitution> wanted;
    for (const Scalar& load : loads_of(roots_of(consumer))) {
      const auto written = find_store(kernel.stages, load->buffer);
      if (!written) continue;
      const auto values =
          invert(written->store->coordinates, plan_.buffers[load->buffer].shape, load->indices);
      if (!values || writers_[load->buffer] != 1) return std::nullopt;
      if (!wanted) wanted = values;
      std::erase_if(*wanted, [&](const auto& entry) {
        const auto other = values->find(entry.first);
        return other == values->end() || other->second != entry.second;
      });
    }
    return wanted;
  }

  /// Keeps the shared variables whose wanted values are digits of the last stage's own, which then
  /// stand for them in the whole kernel.
  void share(Kernel& kernel, const Substitution& wanted) const {
    std::vector<Expr> available = shareable(kernel.stages.back());
    std::vector<Expr> shared;
    Substitution renaming;
    for (const Expr& variable : kernel.shared) {
      const auto value = wanted.find(number_of(variable));
      if (value == wanted.end()) continue;
      const auto digits = sessile::invert(value->second, extent_of(variable), variable);
      std::vector<Expr> own;
      std::ranges::copy_if(available, std::back_inserter(own), [&](const Expr& candidate) {
        return depends_on(value->second, candidate);
      });
      if (!digits || digits->size() != own.size()) continue;
      std::erase_if(available, [&](const Expr& candidate) { return contains(own, candidate); });
      renaming.insert(*value);
      shared.insert(shared.end(), own.begin(), own.end());
      for (Stage& stage : std::span(kernel.stages).first(kernel.stages.size() - 1)) {
        const auto place = stage.variables.erase(std::ranges::find(stage.variables, variable));
        stage.variables.insert(place, own.begin(), own.end());
      }
    }
    for (Stage& stage : std::span(kernel.stages).first(kernel.stages.size() - 1))
      substitute(stage, renaming);
    kernel.shared = std::move(shared);
  }

  Verdict judge(const Kernel& kernel, const Kernel& producer, const Kernel& consumer) const {
    const auto products = std::ranges::count_if(
        kernel.stages, [](const Stage& stage) { return as_contraction(stage).has_value(); });
    const bool is_mixed = products > 0 && products < std::ssize(kernel.stages);
    if (may_be_attention(kernel)) return {true, "the rows of a softmax stay on chip", false};
    if (is_mixed && !options_.group_contractions) return {false, "", false};
    if (products > 1 && !options_.fuse_contractions)
      return {false, "fusing contractions is switched off", false};
    if (!shares_whole_batches(kernel))
      return {false, "the rows of one product are batches of another", false};

    if (has_open_attention(producer) && kernel.shared.size() < producer.shared.size())
      return {false, "attention over an open length needs its heads apart, to run online", false};

    const auto seconds = [&](const Kernel& of) { return model_.seconds({&of, 1}, plan_); };
    const std::array apart = {seconds(producer), seconds(consumer)};
    const Figures ratio = seconds(kernel) / (apart[0] + apart[1]);
    const Figures margin = kLeastGain * least_of(apart[0], apart[1]) / (apart[0] + apart[1]);
    if ((ratio + margin).mean() <= 1) {
      return {true, fmt::format("the intermediates stay in cache, which should save {:.0f}%",
                                100 * (1 - ratio.mean()))};
    }
    if (ratio.mean() <= 1) return {false, "it would save next to nothing"};
    return {
        false,
        fmt::format("{}, so it would take {:.2f} times as long", obstacle(kernel), ratio.mean()),
        true, least_of(ratio, 1).mean() <= 1 - kLeastOccasionalGain};
  }

  /// The likeliest cause of a loss, for reports.
  std::string obstacle(const Kernel& kernel) const {
    const Hardware& hardware = model_.hardware();
    const Figures pieces = model_.sizes().product_of(extents_of(kernel.shared));
    if (least_of(pieces, hardware.workers).mean() < hardware.workers && kernel.shared.size() < 2)
      return "the stages share too few rows for the workers";
    int64_t reused = 0;
    for (const Stage& stage : kernel.stages) {
      if (const auto contraction = as_contraction(stage)) {
        reused += typical_count(contraction->columns) * typical_count(stage.reduction->variables) *
                  size_of(without_widening(contraction->right)->type);
      }
    }
    return reused == 0
               ? "what a task would hand on exceeds the cache"
               : fmt::format("every task would stream {} of right operands", in_words(reused));
  }

  /// A variable that is a batch of one product cannot be tiled, so it must not be another's row.
  static bool shares_whole_batches(const Kernel& kernel) {
    std::vector<Expr> rows;
    std::vector<Expr> batches;
    for (const Stage& stage : kernel.stages) {
      const auto contraction = as_contraction(stage);
      if (!contraction) continue;
      std::ranges::copy(contraction->rows, std::back_inserter(rows));
      std::ranges::copy(contraction->batches, std::back_inserter(batches));
    }
    return std::ranges::none_of(kernel.shared, [&](const Expr& variable) {
      return contains(rows, variable) && contains(batches, variable);
    });
  }

  const Plan& plan_;
  const Options& options_;
  const CostModel& model_;
  std::vector<int> writers_;
  /// Empty unless attention is the one kernel in which contractions join other stages.
  std::set<BufferId> scores_;
  /// Why a stage did not join its producer, by the buffer that it stores first.
  std::map<BufferId, std::string> refusals_;
  std::set<BufferId> occasional_;
  std::map<BufferId, std::vector<Kernel>> parts_;
};

/// Shrinks a buffer to the part that one value of the shared variables writes.
void make_local(Kernel& kernel, Stage& writer, Store& store, Buffer& buffer) {
  const Coordinates written = store.coordinates;
  const Shape shape = buffer.shape;
  const BufferId id = store.buffer;
  for (Stage& stage : kernel.stages) {
    rewrite(stage, {}, [&](const Scalar& node) {
      if (node->kind != ScalarKind::load || node->buffer != id) return node;
      const Substitution values = invert(written, shape, node->indices).value_or(Substitution());
      return make_load(node->type, id, substitute(writer.variables, values));
    });
  }
  store.coordinates = writer.variables;
  buffer.shape = extents_of(writer.variables);
  buffer.storage = Storage::local;
}

/// Takes the shared variables from the stages, and makes local what only they read. `is_private`
/// may say so of a buffer that other kernels name too, which then gets a twin.
void finish(Kernel& kernel, Plan& plan, const std::function<bool(BufferId)>& is_private,
            bool needs_twins) {
  if (kernel.is_sealed || kernel.stages.size() == 1) return;
  const std::set<BufferId> reads = reads_of(kernel);
  for (Stage& stage : kernel.stages) {
    std::erase_if(stage.variables,
                  [&](const Expr& variable) { return contains(kernel.shared, variable); });
  }
  for (Stage& stage : kernel.stages) {
    for (Store& store : stage.stores) {
      const BufferId id = store.buffer;
      if (!reads.contains(id) || !is_private(id)) continue;
      if (needs_twins) {
        const BufferId twin = plan.add(plan.buffers[id]);
        for (Stage& each : kernel.stages) relocate(each, id, twin, std::identity());
      }
      make_local(kernel, stage, store, plan.buffers[store.buffer]);
    }
  }
}

}  // namespace

void group_stages(Plan& plan, const Options& options, const CostModel& model) {
  Grouper grouper(plan, options, model);
  merge_with_producers(plan, std::bind_front(&Grouper::join, &grouper));
  for (Step& step : plan.steps) {
    if (auto* kernel = std::get_if<Kernel>(&step)) grouper.explain(*kernel);
  }
  const std::vector<int> readers = count_readers(plan);
  const std::vector<int> writers = count_writers(plan);
  if (options.keep_alternatives && grouper.has_occasional_gains())
    merge_with_producers(plan, std::bind_front(&Grouper::join_for_some_sizes, &grouper));
  const std::vector<int> joined_readers = count_readers(plan);

  const auto is_read_once = [&](const std::vector<int>& counts) {
    return [&](BufferId id) {
      return plan.buffers[id].storage == Storage::workspace && counts[id] == 1 && writers[id] == 1;
    };
  };
  for (Step& step : std::exchange(plan.steps, {})) {
    auto* kernel = std::get_if<Kernel>(&step);
    std::vector<Kernel> parts =
        kernel != nullptr ? grouper.parts_of(*kernel) : std::vector<Kernel>();
    if (kernel != nullptr) finish(*kernel, plan, is_read_once(joined_readers), !parts.empty());
    if (parts.empty()) {
      plan.steps.push_back(std::move(step));
      continue;
    }
    for (Kernel& part : parts) finish(part, plan, is_read_once(readers), false);
    const Expr pieces = element_count(extents_of(kernel->shared));
    const Expr piece = element_count(extents_of(kernel->stages[0].variables));
    add_alternatives({std::move(parts), {std::move(*kernel)}}, {pieces, piece, pieces * piece},
                     plan, model);
  }
}

}  // namespace sessile::plan
