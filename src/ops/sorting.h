#pragma once

#include <functional>
#include <vector>

#include "ops/value.h"

namespace sessile::ops {

/// Says where the first tuple must come before the second. The last argument is `invariants`.
using Ordering = std::function<Value(const std::vector<Value>&, const std::vector<Value>&,
                                     const std::vector<Value>&)>;

/// Unsigned integers in the same order as the input, with NaN as the largest. No float gives zero.
Value sorting_keys(const Value& input);

/// Sorts tensors of one shape together, stably: in linear time if the ordering compares one key,
/// and otherwise in n log² n steps. Whatever the ordering says, the result is a permutation. It may
/// read no other outer values than `invariants`.
std::vector<Value> sort(const std::vector<Value>& inputs, int axis, const Ordering& ordering,
                        const std::vector<Value>& invariants = {});

/// The positions of the `count` largest or smallest elements, in order. Ties go to the first, and
/// a NaN is larger than any number.
Value top_positions(const Value& input, int axis, const Expr& count, bool largest);

}  // namespace sessile::ops
