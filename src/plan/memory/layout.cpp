// Layouts flow forward. A contraction writes its columns innermost, which makes convolutional
// networks channels-last, and every other stage follows the largest tensor that it reads.

#include <algorithm>
#include <numeric>

#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/analysis/dependences.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

/// Fewer columns than this leave most of a vector empty.
constexpr int64_t kEnoughColumns = 8;
/// The suitability of an operand that fills vectors once it has been packed in each run.
constexpr int kWorthPacking = 3;

/// Sorts by falling stride. A variable that does not move stays behind the one before it.
void sort_by_stride(std::vector<Expr>& variables, const Expr& position) {
  std::map<int, int64_t> strides;
  int64_t previous = INT64_MAX;
  for (const Expr& variable : variables) {
    const int64_t stride = typical_stride(position, variable);
    previous = strides[number_of(variable)] = stride != 0 ? stride : previous;
  }
  std::ranges::stable_sort(variables, std::greater(),
                           [&](const Expr& variable) { return strides[number_of(variable)]; });
}

/// A buffer's new coordinates, in terms of its old ones as `axis_variables`.
struct Relabelling {
  Coordinates coordinates;

  Coordinates operator()(const Coordinates& old) const { return at_coordinates(coordinates, old); }
};

class LayoutChooser {
 public:
  explicit LayoutChooser(Plan& plan)
      : plan_(plan), unseen_writers_(count_writers(plan)), is_fixed_(find_dense_buffers(plan)) {
    for (const Stage* stage : stages_of(plan)) {
      for (const Store& store : stage->stores) {
        if (stage->is_sequential || store.is_update) is_fixed_[store.buffer] = true;
      }
    }
    for (const BufferId output : plan.outputs) is_fixed_[output] = true;
  }

  void run() {
    for (Stage* stage : stages_of(plan_)) {
      // A part of a concatenation may be read before the other parts are written.
      for (const BufferId buffer : reads_of(*stage)) lay_out(buffer);
      relabel_loads(*stage);
      order_variables(*stage);
      for (Store& store : stage->stores) {
        if (const auto found = relabellings_.find(store.buffer); found != relabellings_.end()) {
          store.coordinates = found->second(store.coordinates);
          continue;
        }
        std::vector<Stage*>& writers = writers_[store.buffer];
        if (writers.empty() || writers.back() != stage) writers.push_back(stage);
        if (--unseen_writers_[store.buffer] == 0) lay_out(store.buffer);
      }
    }
  }

 private:
  void relabel_loads(Stage& stage) const {
    rewrite(stage, {}, [&](const Scalar& node) {
      const auto found =
          node->kind == ScalarKind::load ? relabellings_.find(node->buffer) : relabellings_.end();
      return found == relabellings_.end()
                 ? node
                 : make_load(node->type, node->buffer, found->second(node->indices));
    });
    split_divided_variables(stage);
  }

  /// The position in the load that brings the most data. Constants can be rearranged for free.
  std::optional<Expr> leading_position(const std::vector<Scalar>& roots, const Stage& stage) const {
    const std::vector<Expr> variables = all_variables(stage);
    const auto weight = [&](const Scalar& load) {
      return std::tuple(!is_known_before_running(load, plan_),
                        typical_count(variables_in(load, variables)),
                        plan_.buffers[load->buffer].storage != Storage::input);
    };
    const std::vector<Scalar> loads = loads_of(roots);
    if (loads.empty()) return std::nullopt;
    return position_of(*std::ranges::max_element(loads, {}, weight), plan_);
  }

  void follow(const std::vector<Scalar>& roots, const Stage& stage,
              std::vector<Expr>& variables) const {
    if (const auto position = leading_position(roots, stage)) sort_by_stride(variables, *position);
  }

  /// How well a factor's own variables fill vectors.
  int suitability(const Contraction& contraction, const Stage& stage) const {
    if (contraction.columns.empty()) return 0;
    const auto position = leading_position({contraction.right}, stage);
    if (!position) return 0;
    const int64_t columns = typical_count(contraction.columns);
    if (is_known_before_running(contraction.right, plan_)) return columns >= kEnoughColumns ? 5 : 2;
    // Packing a window would store every tap.
    if (has_window(contraction.right, stage)) return 0;
    const Store& store = stage.stores[0];
    const Expr stored = flatten(store.coordinates, plan_.buffers[store.buffer].shape);
    const bool is_contiguous = std::ranges::any_of(contraction.columns, [&](const Expr& column) {
      const bool is_interleaved = is_fixed_[store.buffer] && typical_stride(stored, column) > 1 &&
                                  typical_stride(stored, column) < kEnoughColumns;
      return typical_stride(*position, column) == 1 && typical_count({column}) >= kEnoughColumns &&
             !is_interleaved;
    });
    if (is_contiguous) return 4;
    // Packing pays only if rows reuse it.
    return typical_count(contraction.rows) > 1 ? (columns >= kEnoughColumns ? kWorthPacking : 1)
                                               : 0;
  }

  bool order_as_contraction(Stage& stage) const {
    const auto factors = factors_of(stage);
    if (!factors) return false;
    Contraction best = classify((*factors)[0], (*factors)[1], stage.variables);
    int score = suitability(best, stage);
    Contraction swapped = classify((*factors)[1], (*factors)[0], stage.variables);
    // Elsewhere the columns also set the layout for later stages, such as a softmax's rows.
    const bool packs_far_less = is_fixed_[stage.stores[0].buffer] &&
                                4 * typical_count(swapped.columns) < typical_count(best.columns);
    if (const int other = suitability(swapped, stage);
        (other > score || (other == kWorthPacking && score == other && packs_far_less)) &&
        !has_window(swapped.right, stage)) {
      best = std::move(swapped);
      score = other;
    }
    if (score == 0 || (score <= 2 && has_contiguous_batch(best, stage))) return false;
    std::erase_if(stage.variables, [&](const Expr& variable) {
      return std::ranges::count(best.columns, variable) > 0;
    });
    follow({best.left}, stage, stage.variables);
    follow({best.left}, stage, stage.reduction->variables);
    if (!is_known_before_running(best.right, plan_)) follow({best.right}, stage, best.columns);
    std::ranges::copy(best.columns, std::back_inserter(stage.variables));
    return true;
  }

  bool has_contiguous_batch(const Contraction& contraction, const Stage& stage) const {
    const auto position = leading_position({contraction.left}, stage);
    return position && std::ranges::any_of(contraction.batches, [&](const Expr& batch) {
             return typical_stride(*position, batch) == 1 &&
                    typical_count({batch}) >= kEnoughColumns;
           });
  }

  bool has_window(const Scalar& operand, const Stage& stage) const {
    return typical_count(variables_in(operand, all_variables(stage))) > source_size(operand, plan_);
  }

  void order_variables(Stage& stage) const {
    if (order_as_contraction(stage)) return;
    const bool has_term = stage.reduction && stage.reduction->term;
    const std::vector<Scalar> roots =
        has_term ? std::vector{stage.reduction->term} : roots_of(stage);
    if (!std::ranges::all_of(
            roots, [&](const Scalar& root) { return is_known_before_running(root, plan_); })) {
      follow(roots, stage, stage.variables);
    }
    if (has_term && !stage.is_sequential) follow(roots, stage, stage.reduction->variables);
  }

  static const Store& store_to(const Stage& stage, BufferId buffer) {
    return *std::ranges::find(stage.stores, buffer, &Store::buffer);
  }

  /// The writer's variables become the axes, so that it stores contiguously whatever its view.
  std::optional<Relabelling> by_variables(Stage& writer, BufferId id) {
    Buffer& buffer = plan_.buffers[id];
    const auto solution =
        invert(store_to(writer, id).coordinates, buffer.shape, axis_variables(buffer.shape));
    if (!solution) return std::nullopt;
    // What a map computes for each repeat of a tensor, such as a group's keys, is stored once.
    const Scalar& value = writer.stores[0].value;
    if (!writer.reduction && writer.stores.size() == 1 && !is_copy(writer)) {
      std::erase_if(writer.variables, [&](const Expr& variable) {
        return extent_of(variable).constant() && !depends_on(value, variable);
      });
    }
    buffer.shape = extents_of(writer.variables);
    return Relabelling{substitute(writer.variables, *solution)};
  }

  /// Keeps the axes, and orders them as the writer walks them.
  Relabelling by_permutation(const Stage& writer, BufferId id) {
    Buffer& buffer = plan_.buffers[id];
    const std::vector<Expr>& variables = writer.variables;
    const auto depth = [&](size_t axis) {
      const Expr& coordinate = store_to(writer, id).coordinates[axis];
      return variables.rend() -
             std::find_if(variables.rbegin(), variables.rend(),
                          [&](const Expr& variable) { return depends_on(coordinate, variable); });
    };
    std::vector<size_t> order(buffer.shape.size());
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, depth);
    const Coordinates old = axis_variables(buffer.shape);
    Relabelling relabelling;
    for (const size_t axis : order) relabelling.coordinates.push_back(old[axis]);
    buffer.shape = extents_of(relabelling.coordinates);
    return relabelling;
  }

  void lay_out(BufferId id) {
    const std::vector<Stage*>& writers = writers_[id];
    if (is_fixed_[id] || writers.empty() || relabellings_.contains(id)) return;
    // A contraction suffers most from storing against its grain.
    Stage& leader = **std::ranges::max_element(writers, {}, [](const Stage* writer) {
      return typical_count(writer->variables) * (as_contraction(*writer) ? 4 : 1);
    });
    auto relabelling = writers.size() == 1 ? by_variables(leader, id) : std::nullopt;
    if (!relabelling) relabelling = by_permutation(leader, id);
    for (Stage* writer : writers) {
      for (Store& store : writer->stores) {
        if (store.buffer == id) store.coordinates = (*relabelling)(store.coordinates);
      }
    }
    relabellings_.emplace(id, *std::move(relabelling));
  }

  Plan& plan_;
  std::vector<int> unseen_writers_;
  /// Whether a buffer keeps the order of its axes.
  std::vector<bool> is_fixed_;
  std::map<BufferId, std::vector<Stage*>> writers_;
  std::map<BufferId, Relabelling> relabellings_;
};

}  // namespace

void choose_layouts(Plan& plan) { LayoutChooser(plan).run(); }

void flatten_accesses(Plan& plan) {
  for (Stage* stage : stages_of(plan)) {
    rewrite(*stage, {}, [&](const Scalar& node) {
      if (node->kind != ScalarKind::load) return node;
      return make_load(node->type, node->buffer, {position_of(node, plan)}, node->tensor);
    });
    for (Store& store : stage->stores) {
      store.coordinates = {flatten(store.coordinates, plan.buffers[store.buffer].shape)};
    }
    merge_variables(*stage);
  }
}

}  // namespace sessile::plan
