#pragma once

#include <utility>

#include "plan/ir/plan.h"

namespace sessile::plan {

/// Bounds on an integer.
struct Range {
  int64_t lowest = 0;
  int64_t highest = 0;

  template <typename Integer>
  bool fits() const {
    return std::in_range<Integer>(lowest) && std::in_range<Integer>(highest);
  }
  int64_t magnitude() const { return std::max(-lowest, highest); }
};

/// Looks through loads to what was stored. The plan's steps must stay where they are meanwhile.
class Definitions {
 public:
  explicit Definitions(Plan& plan);

  /// The one store that fills the buffer of a load, or null.
  const Store* store_of(const Scalar& load) const;
  Stage& writer_of(BufferId buffer) const { return *writers_.at(buffer); }
  /// What a load of a weight would give, computed in place if no reduction gives it.
  Scalar definition_of(const Scalar& load) const;
  /// All of int32 unless it fits int16.
  Range range_of(const Scalar& value, int depth = 0) const;

 private:
  Range range_of_operation(const Scalar& value, int depth) const;

  const Plan& plan_;
  std::map<BufferId, Stage*> writers_;
};

}  // namespace sessile::plan
