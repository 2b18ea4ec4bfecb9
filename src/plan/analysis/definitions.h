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

/// Says what loads stand for, in a plan or in a graph.
class Sources {
 public:
  virtual ~Sources() = default;

  /// What a load would give, computed in place, or else the same scalar.
  virtual Scalar definition_of(const Scalar& load) const = 0;
  /// All of int32 unless it fits int16.
  Range range_of(const Scalar& value, int depth = 0) const;

 protected:
  /// A scalar with the same bounds as a load's, or null.
  virtual Scalar stored_in(const Scalar& load) const = 0;
  virtual const Tensor* constant_of(const Scalar& load) const = 0;

 private:
  Range range_of_operation(const Scalar& value, int depth) const;
};

/// Looks through loads to what was stored. The plan's steps must stay where they are meanwhile.
class Definitions final : public Sources {
 public:
  explicit Definitions(Plan& plan);

  /// The one store that fills the buffer of a load, or null.
  const Store* store_of(const Scalar& load) const;
  Stage& writer_of(BufferId buffer) const { return *writers_.at(buffer); }
  /// Answers for a weight that no reduction gives.
  Scalar definition_of(const Scalar& load) const override;

 private:
  Scalar stored_in(const Scalar& load) const override;
  const Tensor* constant_of(const Scalar& load) const override;

  const Plan& plan_;
  std::map<BufferId, Stage*> writers_;
};

}  // namespace sessile::plan
