// At first each tensor has a buffer of its own, and a scatter updates a copy of its base. Aliases
// then nest tensors in others, which makes a forest with a buffer at each root. Siblings do not
// overlap, so a tensor is intact from its own last store until the first update of a tensor around
// it. This checks those intervals on the finished plan, and shares no logic with the passes.

#include "plan/ir/aliasing.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"

namespace sessile::plan {
namespace {

/// Times are positions among the steps, since the stages of one kernel interleave.
struct History {
  BufferId parent = -1;
  BufferId buffer = -1;
  int filled = -1;  ///< By its own plain stores, and all stores of the tensors in it.
  int first_update = INT32_MAX;
  int last_update = -1;
  int overwritten = INT32_MAX;  ///< By an update of a tensor around it.
};

struct Read {
  BufferId tensor;
  BufferId buffer;
  int time;
  /// Whether it is a scatter's load of the element that it combines with.
  bool is_combining = false;
};

class AliasChecker {
 public:
  explicit AliasChecker(const Plan& plan)
      : plan_(plan), tensors_(plan.buffers.size()), is_updated_(plan.buffers.size()) {}

  void run() {
    int time = 0;
    for (const Kernel& kernel : plan_.preparation) note(kernel, time++);
    for (const Step& step : plan_.steps) {
      std::visit([&](const auto& kind) { note(kind, time++); }, step);
    }
    const std::vector<BufferId> nested = nest();
    for (const BufferId id : std::views::reverse(nested)) {
      const History& parent = tensors_[tensors_[id].parent];
      tensors_[id].overwritten = std::min(parent.overwritten, parent.first_update);
      tensors_[id].buffer = parent.buffer;
    }
    for (const History& tensor : tensors_) {
      ensure(tensor.filled < tensor.first_update, "a tensor is updated before it is filled");
    }
    for (const Read& read : reads_) check(read);
  }

 private:
  void note(const Kernel& kernel, int time) {
    for (const Stage& stage : kernel.stages) {
      for (const BufferId table : tables_of(stage)) reads_.push_back({table, table, time});
      for (const Scalar& load : loads_of(roots_of(stage))) {
        const bool is_combining = stage.is_sequential && stage.stores[0].is_update &&
                                  tensor_of(stage.stores[0]) == tensor_of(*load);
        reads_.push_back({tensor_of(*load), load->buffer, time, is_combining});
      }
      for (const Store& store : stage.stores) {
        History& tensor = tensors_[tensor_of(store)];
        (store.is_update ? tensor.last_update : tensor.filled) = time;
        if (!store.is_update) continue;
        tensor.first_update = std::min(tensor.first_update, time);
        is_updated_[store.buffer] = true;
      }
    }
  }

  void note(const ReadExtent& step, int time) {
    reads_.push_back({step.buffer, step.buffer, time});
  }

  template <typename Control>
  void note(const Control& step, int time) {
    for (const BufferId input : step.inputs) reads_.push_back({input, input, time});
  }

  /// Replays the aliases. Returns the tensors that lie in others, each before its parent.
  std::vector<BufferId> nest() {
    std::vector<int> children(tensors_.size());
    for (const auto& [tensor, host] : plan_.aliases) {
      // All that shares the tensor's buffer moved with it, and must still be that tensor.
      BufferId whole = tensor;
      while (tensors_[whole].parent >= 0) {
        whole = tensors_[whole].parent;
        ensure(tensors_[whole].last_update < 0, "an alias is of a tensor that is overwritten");
      }
      ensure(whole != host, "a tensor lies in itself");
      tensors_[whole].parent = host;
      ++children[host];
    }
    std::vector<BufferId> order;
    for (BufferId leaf = 0; leaf < std::ssize(tensors_); ++leaf) {
      tensors_[leaf].buffer = leaf;
      for (BufferId id = leaf; children[id] == 0 && tensors_[id].parent >= 0;) {
        const History& tensor = tensors_[id];
        History& parent = tensors_[tensor.parent];
        parent.filled = std::max({parent.filled, tensor.filled, tensor.last_update});
        order.push_back(id);
        children[id] = -1;
        id = tensor.parent;
        --children[id];
      }
    }
    return order;
  }

  void check(const Read& read) const {
    if (!is_updated_[read.buffer]) return;
    const History& tensor = tensors_[read.tensor];
    ensure(tensor.buffer == read.buffer, "a tensor is read from a buffer that it is not in");
    ensure(tensor.filled < read.time && (tensor.last_update < read.time || read.is_combining),
           "a tensor is read before its last store");
    ensure(read.time < tensor.overwritten, "a tensor is read after an update has overwritten it");
  }

  const Plan& plan_;
  std::vector<History> tensors_;
  std::vector<bool> is_updated_;
  std::vector<Read> reads_;
};

}  // namespace

void verify_aliasing(const Plan& plan) { AliasChecker(plan).run(); }

}  // namespace sessile::plan
