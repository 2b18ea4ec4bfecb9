// Stages that work on the same rows run together, a few rows at a time, so that what one hands to
// the next stays in cache. Softmax, normalisations and chains of products all come from this.

#include <algorithm>

#include "base/error.h"
#include "plan/algorithms/winograd.h"
#include "plan/analysis/access.h"
#include "plan/analysis/attention.h"
#include "plan/analysis/contraction.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

constexpr size_t kMostStagesInKernel = 12;
/// With fewer rows than this to a task, a contraction waits for its right operand.
constexpr int64_t kEnoughRows = 24;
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
  Grouper(const Plan& plan, const Options& options)
      : plan_(plan), options_(options), writers_(count_writers(plan)) {
    if (!options.group_contractions && options.fuse_contractions) scores_ = find_scores(plan);
  }

  void explain(Kernel& kernel) const {
    const auto refusal = refusals_.find(kernel.stages[0].stores[0].buffer);
    if (refusal == refusals_.end() || refusal->second.empty()) return;
    kernel.reason +=
        (kernel.reason.empty() ? "" : "; ") + ("not fused with its producer: " + refusal->second);
  }

  bool join(Kernel& producer, const Stage& consumer) {
    if (prefers_winograd(consumer, plan_, options_) ||
        prefers_winograd(producer.stages[0], plan_, options_))
      return false;
    if (starts_attention(consumer)) return false;
    if (producer.stages.size() >= kMostStagesInKernel || would_overfill(producer, consumer) ||
        is_preparation(producer, plan_) || consumer.is_sequential ||
        producer.stages[0].is_sequential || !reads_rows_only(producer, consumer) ||
        is_small_beside(producer, consumer) || !updates_of(producer).empty() ||
        std::ranges::any_of(consumer.stores, &Store::is_update)) {
      return false;
    }
    Kernel joined = producer;
    if (joined.stages.size() == 1) joined.shared = shareable(joined.stages[0]);
    const auto wanted = wanted_values(joined, consumer);
    if (!wanted) return false;
    joined.stages.push_back(consumer);
    share(joined, *wanted);
    auto [is_profitable, reason, is_open] = judge(joined);
    if (is_open && consumer.schedule.decide("fused", is_profitable) != is_profitable) {
      is_profitable = !is_profitable;
      reason = "a tuning record says so";
    }
    if (!is_profitable) {
      refusals_[consumer.stores[0].buffer] = reason;
      return false;
    }
    joined.reason = "fused: " + reason;
    producer = std::move(joined);
    return true;
  }

 private:
  bool starts_attention(const Stage& stage) const {
    return scores_.contains(stage.stores[0].buffer) && factors_of(stage);
  }

  /// Whether the stages are attention, or its start. The back end cuts up what turns out not to be.
  bool may_be_attention(const Kernel& kernel) const {
    const size_t count = kernel.stages.size();
    return starts_attention(kernel.stages[0]) && count <= Attention::kRoles &&
           factors_of(kernel.stages.back()).has_value() == (count == Attention::kRoles);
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

  /// What the model of traffic and capacity needs to know of a kernel.
  struct Footprint {
    int64_t pieces = 1;
    int64_t largest_stage = 0;
    int64_t handed_bytes = 0;  ///< By the stage that hands on the most, in all.
    int64_t reused_bytes = 0;  ///< The right operands of one batch.
    int64_t batch_rows = INT64_MAX;
    int64_t piece_rows = 1;
    int products = 0;
  };

  Footprint footprint_of(const Kernel& kernel) const {
    Footprint footprint;
    footprint.pieces = std::max<int64_t>(typical_count(kernel.shared), 1);
    for (const Stage& stage : kernel.stages) {
      footprint.largest_stage =
          std::max(footprint.largest_stage, typical_count(all_variables(stage)));
      if (&stage != &kernel.stages.back()) {
        const int64_t bytes =
            typical_count(stage.variables) * size_of(plan_.buffers[stage.stores[0].buffer].type);
        footprint.handed_bytes = std::max(footprint.handed_bytes, bytes);
      }
      const auto contraction = as_contraction(stage);
      if (!contraction) continue;
      ++footprint.products;
      footprint.reused_bytes += typical_count(contraction->columns) *
                                typical_count(stage.reduction->variables) *
                                size_of(without_widening(contraction->right)->type);
      const int64_t rows = typical_count(contraction->rows);
      footprint.batch_rows = std::min(footprint.batch_rows, rows);
      footprint.piece_rows = std::max(
          footprint.piece_rows, rows * typical_count(contraction->batches) / footprint.pieces);
    }
    return footprint;
  }

  Verdict judge(const Kernel& kernel) const {
    const auto [pieces, largest_stage, handed, reused, batch_rows, piece_rows, products] =
        footprint_of(kernel);
    const bool is_mixed = products > 0 && products < std::ssize(kernel.stages);
    if (may_be_attention(kernel)) return {true, "the rows of a softmax stay on chip", false};
    if (is_mixed && !options_.group_contractions) return {false, "", false};
    if (products > 1 && !options_.fuse_contractions)
      return {false, "fusing contractions is switched off", false};
    if (!shares_whole_batches(kernel))
      return {false, "the rows of one product are batches of another", false};
    if (largest_stage <= kSerialElements) return {true, "it is too small for launches of its own"};
    if (pieces < options_.workers)
      return {false, "the stages share too few rows for the workers", false};
    const int64_t room = options_.local_bytes;
    const int64_t rows = products == 0 ? pieces : std::max<int64_t>(typical_rows(kernel), 1);
    // Streaming the right operands again for each task costs less than storing this much.
    // Open sizes may turn out small, and then nothing is saved.
    const bool saves_memory = element_count(extents_of(kernel.shared)).constant() && products > 0 &&
                              piece_rows == 1 && batch_rows >= kEnoughRows && handed > 4 * reused &&
                              handed > 4 * room * options_.workers;
    if (handed / pieces > room / 2 && !saves_memory) {
      return {false, fmt::format("the {} that a task would hand on exceed the cache",
                                 in_words(handed / pieces))};
    }
    const std::string kept = fmt::format("{} of intermediates stay in cache", in_words(handed));
    if (products == 0) return {true, kept};
    if (rows < std::min(batch_rows, kEnoughRows) * options_.workers)
      return {false, fmt::format("{} rows are too few to tile rows alone", rows)};
    if (reused <= room)
      return {true, fmt::format("{}, beside {} of right operands", kept, in_words(reused))};
    const bool reads_once = batch_rows <= kEnoughRows && handed / rows * batch_rows <= room / 2;
    if (reads_once || saves_memory)
      return {true, fmt::format("{}, which outweighs streaming {} of right operands", kept,
                                in_words(reused))};
    return {false, fmt::format("every task would stream {} of right operands to save {} in all",
                               in_words(reused), in_words(handed))};
  }

  /// The rows of the smallest product, over all its batches.
  static int64_t typical_rows(const Kernel& kernel) {
    int64_t rows = INT64_MAX;
    for (const Stage& stage : kernel.stages) {
      if (const auto contraction = as_contraction(stage)) {
        rows =
            std::min(rows, typical_count(contraction->rows) * typical_count(contraction->batches));
      }
    }
    return rows;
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
  std::vector<int> writers_;
  /// Empty unless attention is the one kernel in which contractions join other stages.
  std::set<BufferId> scores_;
  /// Why a stage did not join its producer, by the buffer that it stores first.
  std::map<BufferId, std::string> refusals_;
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

}  // namespace

void group_stages(Plan& plan, const Options& options) {
  Grouper grouper(plan, options);
  merge_with_producers(plan, [&](Kernel& producer, const Kernel& consumer) {
    return grouper.join(producer, consumer.stages[0]);
  });
  const std::vector<int> readers = count_readers(plan);
  const std::vector<int> writers = count_writers(plan);
  for (Step& step : plan.steps) {
    auto* kernel = std::get_if<Kernel>(&step);
    if (kernel != nullptr) grouper.explain(*kernel);
    if (kernel == nullptr || kernel->stages.size() == 1) continue;
    std::set<BufferId> reads;
    for (Stage& stage : kernel->stages) {
      std::erase_if(stage.variables,
                    [&](const Expr& variable) { return contains(kernel->shared, variable); });
      reads.merge(reads_of(stage));
    }
    for (Stage& stage : kernel->stages) {
      for (Store& store : stage.stores) {
        Buffer& buffer = plan.buffers[store.buffer];
        if (buffer.storage == Storage::workspace && readers[store.buffer] == 1 &&
            writers[store.buffer] == 1 && reads.contains(store.buffer)) {
          make_local(*kernel, stage, store, buffer);
        }
      }
    }
  }
}

}  // namespace sessile::plan
