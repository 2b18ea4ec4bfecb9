#pragma once

#include "plan/analysis/quantized.h"

namespace sessile::plan {

/// Gives quantised tensors that a run computes narrow copies, which their writers fill.
class Activations {
 public:
  Activations(Plan& plan, const Definitions& definitions, ElementType byte)
      : plan_(plan), definitions_(definitions), byte_(byte) {}

  /// What a load reads, if that has integer codes and one scale. It is in its writer's terms.
  std::optional<Quantized> find(const Scalar& load) const;
  /// The int32 that stands for zero among its bytes, if it can have those, and else null.
  Scalar zero_of_bytes(const Quantized& value) const;
  BufferId bytes_of(BufferId wide, const Quantized& value);
  /// The int16 of `code - zero`.
  BufferId steps_of(BufferId wide, const Quantized& value);

  /// Lets pools, sums and maps read bytes, wherever the floats are then not needed at all.
  void replace_floats();

 private:
  bool is_same_everywhere(const Scalar& value) const;
  BufferId add_copy(BufferId wide, const Scalar& value);
  bool takes_bytes(const Stage& reader, BufferId wide, const Quantized& value) const;
  void read_bytes(Stage& reader, const Store& source, const Quantized& value);

  Plan& plan_;
  const Definitions& definitions_;
  ElementType byte_;
  std::map<std::pair<BufferId, ElementType>, BufferId> copies_;
};

/// `code - zero`, as an int32.
Scalar steps_of(const Quantized& value);
/// Its range, which is all of int32 if the zero point is a float.
Range range_of_steps(const Quantized& value, const Definitions& definitions);

}  // namespace sessile::plan
