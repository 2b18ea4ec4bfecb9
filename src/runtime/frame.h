#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "runtime/executor.h"
#include "runtime/loaded_program.h"
#include "runtime/recycler.h"
#include "runtime/symbols.h"

namespace sessile::runtime {

/// The state of one run at a time: a queue, workspace, and the sizes and arguments of the previous
/// run, which serve again if its symbols do. After an exception it must not be used.
class Frame {
 public:
  Frame(const LoadedProgram& loaded, Device& device);
  ~Frame();

  /// Adds the time of each launch to `seconds`, if that is given.
  std::vector<Tensor> run(const std::vector<Tensor>& inputs, const Resident* resident,
                          std::vector<double>* seconds, Lengths* lengths,
                          std::span<const Tensor> destinations);
  /// Waits for the runs that did not, and raises their fault. The frame stays usable.
  void settle();
  bool is_unsettled() const { return is_unsettled_; }
  /// As the previous run left them.
  const Symbols& symbols() const { return symbols_; }

 private:
  struct Activation;
  struct SegmentState;

  /// The arguments must have been matched. They and the results lie on the device. A nested program
  /// may overwrite the arguments that own their elements.
  std::vector<Tensor> execute(Activation& activation, std::span<const Tensor> arguments);
  std::vector<Tensor> call(Activation& activation, std::span<const Tensor> arguments);
  /// Places the outputs of the extensions whose lengths have become known.
  void extend(Activation& activation, std::span<const Tensor> arguments,
              std::vector<Tensor>& outputs);
  void resize(Activation& activation, const Segment& segment, SegmentState& state);
  void launch(const Activation& activation, const Segment& segment, Sequence& sequence);
  void time_calls(const Sequence& sequence);

  void read_extent(const Activation& activation, const ReadExtent& extent);
  std::vector<Tensor> branch(const Activation& activation, const Segment& segment,
                             SegmentState& state);
  std::vector<Tensor> repeat(const Activation& activation, const Segment& segment,
                             SegmentState& state);
  /// Goes on with a loop whose body only launches, and whose latest trip changed no size and gave
  /// `given`. A trip is then just its kernels, on two sets of buffers in turn. Gives the trip
  /// count.
  int64_t repeat_in_place(Activation& body, int64_t trip, int64_t limit,
                          std::span<Tensor> arguments, std::span<Tensor> given,
                          const std::function<void()>& push_all);
  Tensor empty_stack(const Slot& slot);
  void push(Tensor& stack, const Tensor& element, const Slot& slot);

  /// The tensors in the slots. Only the dying ones among the first `given` may own their elements.
  std::vector<Tensor> hand_over(const Activation& activation, const Segment& segment,
                                std::span<const SlotId> slots, size_t given) const;
  /// Whether workspace is given back after each run.
  bool borrows() const { return lender_ != nullptr || device_.commons() != nullptr; }
  Memory take_workspace(int64_t bytes);
  Tensor allocate(ElementType type, std::vector<int64_t> shape);
  Tensor upload(const Tensor& tensor);
  Tensor duplicate(const Tensor& tensor);
  /// A device's tensor, or a copy that its kernels can read.
  Tensor aligned(const Tensor& tensor);
  /// The donated argument, or a copy if writing to it would not be safe.
  Tensor writable(std::span<const Tensor> arguments, int position);
  template <typename Scalar>
  Scalar read(const std::byte* address);
  void wait();

  const LoadedProgram& loaded_;
  Device& device_;
  std::unique_ptr<Queue> queue_;
  std::shared_ptr<Recycler> recycler_;
  Symbols symbols_;
  std::unique_ptr<Activation> root_;
  const Resident* lender_ = nullptr;
  bool is_unsettled_ = false;
  std::vector<double>* seconds_ = nullptr;
  Lengths* lengths_ = nullptr;
  std::span<const Tensor> destinations_;
};

}  // namespace sessile::runtime
