#pragma once

#include <functional>
#include <vector>

#include "ops/value.h"

namespace sessile::ops {

/// Builds a nested graph from its arguments, which are the only outer values that it may read.
using Body = std::function<std::vector<Value>(Builder&, const std::vector<Value>&)>;

/// The results of one body or the other. Their sizes may differ, but not their types or ranks.
std::vector<Value> branch(const Value& condition, const std::vector<Value>& arguments,
                          const Body& then_body, const Body& else_body);

/// A loop, as `graph::While` describes it. `trips` and `start` may be absent. Carried values may
/// change size, in which case the body is built again, with symbols for those sizes.
std::vector<Value> repeat(const Value& trips, const Value& start, const std::vector<Value>& carried,
                          const std::vector<Value>& invariants, const Body& body);

/// The value of a boolean with one element, if it is the same in every run.
std::optional<bool> decide(const Value& condition);

}  // namespace sessile::ops
