// Where the user allows it, a product's weights are kept as bfloat16. If the target multiplies
// pairs of those, whatever writes the other operand rounds that too.

#include <algorithm>

#include "plan/analysis/access.h"
#include "plan/analysis/contraction.h"
#include "plan/analysis/dependences.h"
#include "plan/analysis/padded_load.h"
#include "plan/ir/arithmetic.h"
#include "plan/passes.h"

namespace sessile::plan {
namespace {

constexpr ElementType kWide = ElementType::float32;
constexpr ElementType kNarrow = ElementType::bfloat16;
/// With fewer, the rounding costs more than the product saves.
constexpr int64_t kFewestColumns = 24;

class Halver {
 public:
  explicit Halver(Plan& plan) : plan_(plan), counts_(count_writers(plan)) {
    for (Stage* stage : stages_of(plan)) {
      for (const Store& store : stage->stores) {
        if (!stage->is_sequential && !store.is_update) writers_[store.buffer].push_back(stage);
      }
    }
  }

  Scalar left_of(const Contraction& product, const Stage& stage) {
    const auto left = as_padded_load(product.left);
    if (!left || left->fill != 0 || typical_count(product.columns) < kFewestColumns ||
        !left->has_words(stage.reduction->variables.back(), 2, plan_))
      return product.left;
    const BufferId wide = left->load->buffer;
    if (counts_[wide] == 0 || counts_[wide] != std::ssize(writers_[wide])) return product.left;
    return cast(left->from(copy_of(wide), {kNarrow, 0}), kWide);
  }

 private:
  BufferId copy_of(BufferId wide) {
    if (const auto found = copies_.find(wide); found != copies_.end()) return found->second;
    const BufferId narrow = copies_[wide] = plan_.add(
        {kNarrow, plan_.buffers[wide].shape, Storage::workspace, plan_.buffers[wide].name});
    for (Stage* writer : std::set(writers_[wide].begin(), writers_[wide].end())) {
      for (const Store& store : std::vector(writer->stores)) {
        if (store.buffer == wide)
          writer->stores.push_back({narrow, store.coordinates, cast(store.value, kNarrow)});
      }
    }
    return narrow;
  }

  Plan& plan_;
  std::vector<int> counts_;
  std::map<BufferId, std::vector<Stage*>> writers_;
  std::map<BufferId, BufferId> copies_;
};

}  // namespace

void round_to_bfloat16(Plan& plan, const Options& options) {
  Halver halver(plan);
  for (Stage* stage : stages_of(plan)) {
    const auto product = as_contraction(*stage);
    if (!product || product->right->type != kWide || product->right->kind != ScalarKind::load ||
        !is_known_before_running(product->right, plan) ||
        is_known_before_running(product->left, plan) ||
        plan.buffers[product->right->buffer].panel_width != 0)
      continue;
    stage->reduction->term =
        apply(Operation::multiply,
              {options.multiply_bfloat16 ? halver.left_of(*product, *stage) : product->left,
               cast(cast(product->right, kNarrow), kWide)});
  }
  remove_unread_stores(plan);
}

}  // namespace sessile::plan
