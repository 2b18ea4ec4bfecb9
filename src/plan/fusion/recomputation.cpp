// A product of two long lists and a short depth gives a tensor of pairs, as attention's scores are,
// and elementwise stages make more of them. Where only reductions read such a family of tensors,
// each can compute the elements again from the lists, and none is stored.

#include <algorithm>
#include <numeric>
#include <utility>

#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/analysis/dependences.h"
#include "plan/fusion/recomputed_kernel.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

/// Pairs of shorter lists take little more memory than the lists do.
constexpr int64_t kShortestList = 256;
/// Between less equal lists, a reduction along the longer one would have too few rows.
constexpr int64_t kLargestRatio = 16;

bool is_worthwhile(const RecomputedKernel& kernel, bool is_in_gradient) {
  const auto rows = extent_of(kernel.row).constant();
  const auto keys = extent_of(kernel.key).constant();
  if (rows && keys) {
    const auto [least, most] = std::minmax(*rows, *keys);
    return least >= kShortestList && most <= kLargestRatio * least;
  }
  // Other open lengths are those of a decoder, which mostly has one query.
  return !rows && !keys && (is_in_gradient || extent_of(kernel.row) == extent_of(kernel.key));
}

/// The stages of a softmax that is contracted as it is. Grouping makes them one online kernel.
struct PlainAttention {
  Stage* maximum;
  Stage* exponentials;
  Stage* sum;
  Stage* weights;
  Stage* contraction;
};

class Recomputer {
 public:
  explicit Recomputer(Plan& plan)
      : plan_(plan),
        counts_(count_writers(plan)),
        is_dense_(find_dense_buffers(plan)),
        writer_(plan.buffers.size()),
        family_(plan.buffers.size()) {
    std::iota(family_.begin(), family_.end(), 0);
    for (Stage* stage : stages_of(plan)) {
      for (const Store& store : stage->stores) writer_[store.buffer] = stage;
    }
  }

  void run() {
    for (Step& step : plan_.steps) {
      if (auto* kernel = std::get_if<Kernel>(&step)) {
        for (Stage& stage : kernel->stages) classify(*kernel, stage);
      }
    }
    std::map<BufferId, Family> families;
    for (const auto& [buffer, writer] : pairs_)
      families[family_of(buffer)].writers[buffer] = writer;
    for (const auto& [stage, buffer] : readers_) {
      std::vector<Stage*>& readers = families[family_of(buffer)].readers;
      if (readers.empty() || readers.back() != stage) readers.push_back(stage);
    }
    for (const BufferId buffer : needed_) families.erase(family_of(buffer));
    for (const auto& [name, family] : families) consider(family);
    replace();
  }

 private:
  struct Family {
    PairWriters writers;
    std::vector<Stage*> readers;
  };

  BufferId family_of(BufferId buffer) {
    while (family_[buffer] != buffer) buffer = family_[buffer] = family_[family_[buffer]];
    return buffer;
  }

  /// Whether the stage would read the same at any later time. A loop may change its operands.
  bool can_run_later(const Stage& stage) const {
    return std::ranges::all_of(reads_of(stage), [&](BufferId id) {
      return !is_dense_[id] && (writer_[id] == nullptr || earlier_.contains(writer_[id]));
    });
  }

  bool gives_pairs(const Stage& stage) const {
    const auto product = as_contraction(stage);
    return product && product->left->type == ElementType::float32 &&
           element_count(extents_of(stage.reduction->variables)).interval().upper <=
               kWidestRecomputation &&
           !is_known_before_running(product->left, plan_) &&
           !is_known_before_running(product->right, plan_);
  }

  /// A product may both read one family and start another.
  void classify(const Kernel& kernel, Stage& stage) {
    const bool is_plain = !kernel.is_sealed && kernel.condition.holds == 1 && !stage.is_sequential;
    const bool may_join =
        is_plain && (!stage.reduction || gives_pairs(stage)) && can_run_later(stage);
    earlier_.insert(&stage);
    for (const BufferId id : reads_of(stage)) {
      if (!is_plain && pairs_.contains(id)) needed_.push_back(id);
    }
    if (!is_plain) return;
    std::vector<Scalar> values = roots_of(stage);
    if (stage.reduction) {
      for (const Scalar& load : loads_of({values[0]})) {
        if (pairs_.contains(load->buffer)) readers_.emplace_back(&stage, load->buffer);
      }
      values.erase(values.begin());
    }
    std::vector<BufferId> members;
    for (const Scalar& load : loads_of(values)) {
      if (!pairs_.contains(load->buffer)) continue;
      const bool is_as_large = element_count(plan_.buffers[load->buffer].shape) ==
                               element_count(extents_of(stage.variables));
      (may_join && is_as_large ? members : needed_).push_back(load->buffer);
    }
    if (!may_join || (!stage.reduction && members.empty())) return;
    for (const Store& store : stage.stores) {
      const BufferId id = store.buffer;
      if (plan_.buffers[id].storage == Storage::workspace && counts_[id] == 1 && !is_dense_[id]) {
        pairs_[id] = &stage;
      } else {
        needed_.push_back(id);
      }
      members.push_back(id);
    }
    for (const BufferId member : members) family_[family_of(member)] = family_of(members[0]);
  }

  /// If the value loads one tensor of pairs, and one result for each of its rows, their stages.
  std::optional<std::array<Stage*, 2>> by_rows(const Scalar& value, Operation operation) const {
    const std::set<BufferId> reads = reads_of(Stage{.stores = {{-1, {}, value}}});
    if (reads.size() != 2) return std::nullopt;
    BufferId elements = *reads.begin();
    BufferId results = *reads.rbegin();
    if (!pairs_.contains(elements)) std::swap(elements, results);
    Stage* reducer = writer_[results];
    if (!pairs_.contains(elements) || reducer == nullptr || counts_[results] != 1 ||
        !reducer->reduction || reducer->is_sequential ||
        reducer->reduction->operation != operation || reducer->stores[0].buffer != results)
      return std::nullopt;
    const Scalar& term = without_widening(reducer->reduction->term);
    if (term->kind != ScalarKind::load || term->buffer != elements) return std::nullopt;
    return std::array{writer_[elements], reducer};
  }

  Scalar stored_in(BufferId buffer) const {
    return std::ranges::find(writer_[buffer]->stores, buffer, &Store::buffer)->value;
  }

  std::optional<PlainAttention> as_plain_attention(Stage& stage,
                                                   const RecomputedKernel& kernel) const {
    if (!kernel.values || kernel.products.size() != 1) return std::nullopt;
    for (const Scalar& factor : stage.reduction->term->operands) {
      const Scalar& load = without_widening(factor);
      if (load->kind != ScalarKind::load || !pairs_.contains(load->buffer)) continue;
      const auto weighed = by_rows(stored_in(load->buffer), Operation::add);
      if (!weighed) continue;
      const auto [exponentials, sum] = *weighed;
      const auto raised =
          by_rows(stored_in(without_widening(sum->reduction->term)->buffer), Operation::maximum);
      const auto is_sum_of_column = [&](const Scalar& each) {
        return each->buffer == sum->stores[0].buffer && depends_on(each, kernel.key);
      };
      if (raised && std::ranges::none_of(loads_of({kernel.weights}), is_sum_of_column))
        return PlainAttention{(*raised)[1], exponentials, sum, writer_[load->buffer], &stage};
    }
    return std::nullopt;
  }

  void consider(const Family& family) {
    std::map<const Stage*, RecomputedKernel> kernels;
    std::optional<PlainAttention> plain;
    bool is_gradient = false;
    Schedule schedule;
    for (Stage* reader : family.readers) {
      auto kernel = as_recomputed(*reader, family.writers, plan_);
      if (!kernel) return;
      is_gradient = is_gradient || kernel->products.size() > 1;
      if (!schedule) schedule = kernel->products[0].schedule;
      if (!plain) plain = as_plain_attention(*reader, *kernel);
      kernels.emplace(reader, *std::move(kernel));
    }
    if (plain) {
      for (const Stage* stage : {plain->maximum, plain->sum, plain->contraction})
        kernels.erase(stage);
    }
    const bool pays = std::ranges::all_of(
        kernels, [&](const auto& entry) { return is_worthwhile(entry.second, is_gradient); });
    if (!kernels.empty() && !schedule.decide("recomputed", pays)) return;
    if (plain) attentions_.push_back(*plain);
    replaced_.merge(kernels);
  }

  /// An online softmax hands its results on in buffers of its own, and stores them for others.
  void hand_on_privately(Stage& reducer, Stage& reader) {
    const Store store = reducer.stores[0];
    Buffer buffer = plan_.buffers[store.buffer];
    buffer.storage = Storage::workspace;
    const BufferId twin = plan_.add(std::move(buffer));
    reducer.stores.insert(reducer.stores.begin(), {twin, store.coordinates, store.value});
    rewrite(reader, {}, [&](const Scalar& node) {
      const bool is_result = node->kind == ScalarKind::load && node->buffer == store.buffer;
      return is_result ? make_load(node->type, twin, node->indices) : node;
    });
  }

  void replace() {
    if (attentions_.empty() && replaced_.empty()) return;
    for (const PlainAttention& attention : attentions_) {
      hand_on_privately(*attention.maximum, *attention.exponentials);
      hand_on_privately(*attention.sum, *attention.weights);
    }
    for (Step& step : std::exchange(plan_.steps, {})) {
      const auto* kernel = std::get_if<Kernel>(&step);
      const auto found = replaced_.find(kernel != nullptr ? kernel->stages.data() : nullptr);
      if (found == replaced_.end()) {
        plan_.steps.push_back(std::move(step));
      } else {
        std::ranges::move(kernels_of(found->second, plan_), std::back_inserter(plan_.steps));
      }
    }
    remove_unread_stores(plan_);
  }

  Plan& plan_;
  std::vector<int> counts_;
  std::vector<bool> is_dense_;
  /// The last one of each buffer.
  std::vector<Stage*> writer_;
  std::set<const Stage*> earlier_;
  PairWriters pairs_;
  /// Links that lead all buffers of a family to the same one.
  std::vector<BufferId> family_;
  /// Buffers whose families must be stored.
  std::vector<BufferId> needed_;
  std::vector<std::pair<Stage*, BufferId>> readers_;
  std::map<const Stage*, RecomputedKernel> replaced_;
  std::vector<PlainAttention> attentions_;
};

}  // namespace

void recompute_pairs(Plan& plan) { Recomputer(plan).run(); }

}  // namespace sessile::plan
