#pragma once

#include <functional>
#include <vector>

#include "ops/value.h"

namespace sessile::ops {

/// Narrow floats accumulate in float32. With `keep`, the axes stay, with size one.
Value reduce(Operation operation, const Value& input, const std::vector<int>& axes, bool keep,
             graph::Ties ties = graph::Ties::shared);
/// The bare primitive, on the last `count` axes. Its input may be larger than a tensor can be.
Value reduce_last(Operation operation, const Value& input, int count,
                  graph::Ties ties = graph::Ties::shared);
Value sum(const Value& input, const std::vector<int>& axes, bool keep);
Value mean(const Value& input, const std::vector<int>& axes, bool keep);
Value log_sum_exp(const Value& input, const std::vector<int>& axes, bool keep);
/// The first or last position of the minimum or the maximum. A NaN wins over any number.
Value position_of_extreme(Operation extreme, const Value& input, int axis, bool last, bool keep);
/// The inclusive running reduction.
Value scan(Operation operation, const Value& input, int axis);

/// Any associative function of two tuples, applied to whole tensors.
using Combiner =
    std::function<std::vector<Value>(const std::vector<Value>&, const std::vector<Value>&)>;
/// These two work along the last axis, whose length is fixed and not zero, and keep the order of
/// the operands. They take a step for each bit of the length.
std::vector<Value> reduce_in_pairs(std::vector<Value> inputs, const Combiner& combiner);
std::vector<Value> scan_by_doubling(std::vector<Value> inputs, const Combiner& combiner);

/// A weight is `exponential(input - base) * factor`. These two keep the axes, and are never narrow.
struct Softmax {
  Value weights;
  Value bases;
  Value factors;
};
/// If guarded, a row that is all minus infinity, as one that a mask hides is, gives zeros.
Softmax softmax_steps(const Value& input, const std::vector<int>& axes, bool is_guarded);
Value softmax(const Value& input, const std::vector<int>& axes);
Value guarded_softmax(const Value& input, const std::vector<int>& axes);
Value log_softmax(const Value& input, const std::vector<int>& axes);
/// `logarithm`, but as accurate as `log_softmax` where the input is a sum of exponentials.
Value careful_logarithm(const Value& input);

/// All in float32, or in float64 for such an input.
struct Standardized {
  Value value;
  Value mean;
  Value inverse_deviation;
};
/// Zero mean and unit variance over `axes`, in two passes, which a large mean does not disturb.
Standardized standardize(const Value& input, const std::vector<int>& axes, double epsilon);
/// A root mean square of one over `axes`, in float32 at least. The mean counts as zero.
Standardized normalize_root_mean_square(const Value& input, const std::vector<int>& axes,
                                        double epsilon);

}  // namespace sessile::ops
