#include <algorithm>
#include <ranges>

#include "plan/analysis/dependences.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

/// Bounds the time that one kernel takes to compile.
constexpr int kMostNodesInStage = 256;
constexpr size_t kMostStoresInStage = 16;

const Store* store_to(const Stage& stage, BufferId buffer) {
  const auto found = std::ranges::find(stage.stores, buffer, &Store::buffer);
  return found == stage.stores.end() ? nullptr : &*found;
}

/// A scatter is too, if its updates cannot collide and it does not read what it writes.
bool is_elementwise(const Stage& stage) {
  if (!stage.reduction) return true;
  return !stage.reduction->term && stage.reduction->variables.empty() &&
         !reads_of(stage).contains(stage.stores[0].buffer);
}

class Fuser {
 public:
  Fuser(const Plan& plan, const Options& options)
      : plan_(plan),
        options_(options),
        writers_(count_writers(plan)),
        unfused_readers_(count_readers(plan)) {}

  bool fuse(Stage& producer, const Stage& consumer) {
    if (!options_.virtual_tensors && (is_copy(producer) || is_copy(consumer))) return false;
    if (is_kept_copy(producer) || is_kept_copy(consumer)) return false;
    if (!is_elementwise(consumer) || producer.is_sequential ||
        producer.stores.size() >= kMostStoresInStage ||
        count_nodes(roots_of(producer)) + count_nodes(roots_of(consumer)) > kMostNodesInStage ||
        std::ranges::any_of(tables_of(consumer),
                            [&](BufferId table) { return store_to(producer, table); })) {
      return false;
    }
    const auto place = consumer_variables(producer, consumer);
    if (!place) return false;
    Stage moved = consumer;
    bool reads_elsewhere = false;
    rewrite(
        moved, [&](const Expr& index) { return substitute(index, *place); },
        [&](const Scalar& node) {
          const Store* store =
              node->kind == ScalarKind::load ? store_to(producer, node->buffer) : nullptr;
          if (store == nullptr) return node;
          reads_elsewhere =
              reads_elsewhere || writers_[node->buffer] != 1 || store->coordinates != node->indices;
          return store->value;
        });
    // Two stores to one buffer could overlap.
    if (reads_elsewhere || std::ranges::any_of(consumer.stores, [&](const Store& store) {
          return store.is_update && store_to(producer, store.buffer) != nullptr;
        })) {
      return false;
    }
    for (const BufferId buffer : reads_of(consumer)) {
      if (store_to(producer, buffer) != nullptr) --unfused_readers_[buffer];
    }
    std::erase_if(producer.stores, [&](const Store& store) {
      return unfused_readers_[store.buffer] == 0 &&
             plan_.buffers[store.buffer].storage != Storage::output;
    });
    std::ranges::move(moved.stores, std::back_inserter(producer.stores));
    add_origins(producer, consumer.origins);
    split_divided_variables(producer);
    return true;
  }

 private:
  /// The consumer's variables in terms of the producer's.
  std::optional<Substitution> consumer_variables(const Stage& producer,
                                                 const Stage& consumer) const {
    for (const Scalar& load : loads_of(roots_of(consumer))) {
      const Store* store = store_to(producer, load->buffer);
      if (store == nullptr) continue;
      auto solution = invert(load->indices, plan_.buffers[load->buffer].shape, store->coordinates);
      if (solution && solution->size() == consumer.variables.size()) return solution;
      break;
    }
    return std::nullopt;
  }

  const Plan& plan_;
  const Options& options_;
  std::vector<int> writers_;
  std::vector<int> unfused_readers_;
};

}  // namespace

void remove_unread_stores(Plan& plan) {
  std::vector<int> readers = count_readers(plan);
  for (Step& step : std::views::reverse(plan.steps)) {
    auto* kernel = std::get_if<Kernel>(&step);
    if (kernel == nullptr) continue;
    Stage& stage = kernel->stages[0];
    const std::set<BufferId> reads = reads_of(stage);
    std::erase_if(stage.stores, [&](const Store& store) {
      return readers[store.buffer] == 0 && plan.buffers[store.buffer].storage != Storage::output;
    });
    if (!stage.stores.empty()) continue;
    for (const BufferId buffer : reads) --readers[buffer];
  }
  std::erase_if(plan.steps, [](const Step& step) {
    const auto* kernel = std::get_if<Kernel>(&step);
    return kernel != nullptr && kernel->stages[0].stores.empty();
  });
}

void fuse_consumers(Plan& plan, const Options& options) {
  remove_unread_stores(plan);
  Fuser fuser(plan, options);
  merge_with_producers(plan, [&](Kernel& producer, const Kernel& consumer) {
    return !would_overfill(producer, consumer.stages[0]) &&
           fuser.fuse(producer.stages[0], consumer.stages[0]);
  });
}

}  // namespace sessile::plan
