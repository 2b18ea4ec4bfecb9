#pragma once

#include <vector>

#include "runtime/cuda/context.h"
#include "runtime/cuda/kernel.h"

namespace sessile::runtime::cuda {

/// A loaded kernel, which no longer has its code.
struct Function : Kernel {
  Owned module;
  Handle handle = nullptr;
};

/// Its own stream keeps order with the legacy default stream.
std::unique_ptr<Queue> make_queue(const Context& context,
                                  std::shared_ptr<const std::vector<Function>> functions);

/// The end of all that such queues have been given so far.
class Milestone {
 public:
  explicit Milestone(const Context& context);

  bool is_reached() const;
  /// What the stream is given from now on waits for it.
  void precede(Handle stream) const;

 private:
  Context context_;
  Owned event_;
};

}  // namespace sessile::runtime::cuda
